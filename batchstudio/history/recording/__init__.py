"""Recordings: histories as Zarr v3 groups. docs/recordings.md specifies the format."""
