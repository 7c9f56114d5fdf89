"""Holds a deployment of a policy against its training, and names each difference."""
