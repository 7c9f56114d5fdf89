"""The cross-check, which runs recorded rows again in C MuJoCo."""
