"""What rows and the model alone say of a policy: whether it has learnt, its tracking and gait."""
