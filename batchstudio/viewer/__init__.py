"""The window: shows a `History` in MuJoCo Studio.

Two threads meet here, and only by Studio's messages. The sim thread runs `source`, which fetches
rows and draws overlays. The viewer thread runs `window`, which never waits for the device.
"""
