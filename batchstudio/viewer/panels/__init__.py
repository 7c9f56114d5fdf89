"""The panels, and the parts that they are made of. They run on the viewer thread."""
