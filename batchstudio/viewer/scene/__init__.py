"""The 3D view: the grid of envs, the camera and the overlays. It runs on the viewer thread."""
