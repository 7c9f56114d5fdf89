"""Where the window opens: in Studio's own window, in a browser, or in the lite window."""
