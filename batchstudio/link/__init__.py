"""Both ends of the socket between a trainer and a viewer. See docs/reference/formats.md."""
