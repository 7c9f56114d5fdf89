"""Analyses of a history: contacts, causes of failure, and a cross-check with C MuJoCo."""
