"""The panels that find the env that went wrong, show why, and run it again."""
