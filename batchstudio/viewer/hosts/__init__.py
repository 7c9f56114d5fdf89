"""The viewers that host the window: Studio's native window, a browser, and the lite window."""
