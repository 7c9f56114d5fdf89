"""What runs on the window's sim thread: loading, fetching rows, edits and breakpoints."""
