"""The window, its actions, its keys and its widgets. They run on the viewer thread."""
