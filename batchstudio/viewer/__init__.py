"""The window: shows a `History` in MuJoCo Studio, in a browser or in the lite window.

The window has two threads, which communicate only by Studio's messages and those in `events`.

The sim thread steps the batch and reads from the device:
    sim: Builds a batch for each model, fetches rows, draws overlays, and applies edits and
        breakpoints.

The viewer thread draws, and never waits for the device:
    ui: The window's layout, actions, keys, mouse and widgets.
    panels: The panels, and the parts that they are made of.
    scene: The 3D view, with the grid of envs, the camera and the overlays' geoms.

`hosts` has the viewers (Studio's own window, a browser and the lite window), and launches one
with the plugins of both threads. The modules directly in this package are shared by both.
"""
