"""The work of `History.explain`. Each file looks for one or two kinds of finding."""
