"""Rows, where they are kept, and the one interface through which they are read."""
