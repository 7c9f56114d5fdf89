"""The window: shows a `History` in MuJoCo Studio, in a browser or in the lite window.

Two threads meet here, and only by Studio's messages. The sim thread runs `loader`, which gives each
batch a `source` to fetch rows and draw overlays. The viewer thread runs `window`, which never waits
for the device.
"""
