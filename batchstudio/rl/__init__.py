"""Tasks and policies: the built-in ones, and how to find the user's."""
