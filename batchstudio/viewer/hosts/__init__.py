"""The window hosts: Studio's native window, a browser, and the lite window."""
