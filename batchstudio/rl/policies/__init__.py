"""The built-in policies, checkpoints, and how the user's policy is found."""
