"""What runs on the window's viewer thread: the window, its actions, keys and widgets."""
