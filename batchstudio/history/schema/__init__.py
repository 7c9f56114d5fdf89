"""The definition of a row: its channels, their names, and how they are packed."""
