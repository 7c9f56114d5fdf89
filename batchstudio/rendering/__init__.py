"""Pictures and video of a history, with no window."""
