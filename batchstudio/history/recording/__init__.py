"""Recordings: histories as Zarr v3 groups. See docs/reference/formats.md."""
