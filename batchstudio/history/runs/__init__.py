"""A training run on disk: its folder, its index, and the dips of its curves."""
