"""Both ends of the socket between a trainer and a viewer. docs/attach.md gives the protocol."""
