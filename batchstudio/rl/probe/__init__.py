"""The trainer's side of attaching. Nothing here loads Studio or ImGui.

`probe` is what the user calls. `rows` turns their arrays into a row, and `tape` keeps it on the
device. A `Session` is all that the host knows of that, which `server` offers to viewers.
"""
