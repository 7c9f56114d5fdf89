"""The built-in tasks, and how the user's task is found and built."""
