"""The adapter of Newton's `SolverMuJoCo`."""
