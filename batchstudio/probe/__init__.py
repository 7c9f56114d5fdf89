"""The code that runs inside the user's trainer. Nothing here loads Studio or ImGui.

`probe` is what the user calls. `rows` turns the user's arrays into a row, and `tape` keeps the rows
on the device. A `Session` is the Python side of a tape, and `answers` serves viewers from it.
"""

import batchstudio.steppers  # noqa: F401  (imports MJX quietly before the probe does)
