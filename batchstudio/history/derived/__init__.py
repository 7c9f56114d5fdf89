"""The channels that are computed from the rows when they are asked for."""
