"""What runs inside the user's trainer. Nothing here loads Studio or ImGui.

`probe` is what the user calls. `rows` turns their arrays into a row, and `tape` keeps it on the
device. A `Session` is the Python side of that, and `answers` serves viewers from it.
"""

import batchstudio.steppers  # noqa: F401  (imports MJX quietly before the probe does)
