"""The link to a running trainer, and a viewer's end of it. docs/attach.md gives the protocol."""
