"""Finds the rows in which the engine dropped contacts or constraints."""

import numpy as np

from batchstudio.analysis.checks.registry import Finding, counted
from batchstudio.history.region import Region
from batchstudio.history.schema.state import Health

# What each bit says, and the fix for a source whose buffer sizes are not known.
_MEANINGS = {
    Health.CONTACTS_DROPPED: ("contacts", "raise naconmax, which is nconmax for each env in mjlab"),
    Health.CONSTRAINTS_DROPPED: ("constraints", "raise njmax"),
    Health.SHAPE_TOO_FINE: (
        "contacts of one pair of geoms",
        "give the height field or mesh fewer faces",
    ),
    Health.SENSOR_CONTACTS_DROPPED: ("contacts of a sensor", "raise contact_sensor_maxmatch"),
}


def findings(rows: Region) -> list[Finding]:
    counts = {bit: np.zeros(len(rows.positions), int) for bit in _MEANINGS}
    first: dict[Health, tuple[int, int]] = {}
    for steps, arrays in rows.blocks("health"):
        health = arrays["health"]
        # A larger buffer would not bring back the contacts of a shape that is too fine.
        too_fine = health & int(Health.SHAPE_TOO_FINE) != 0
        for bit in _MEANINGS:
            is_set = (health & int(bit) != 0) & ~(too_fine & (bit == Health.CONTACTS_DROPPED))
            counts[bit] += is_set.sum(axis=0)
            if bit not in first and is_set.any():
                row, column = np.unravel_index(is_set.argmax(), is_set.shape)
                first[bit] = int(rows.envs[column]), int(steps[row])
    found = []
    for bit, (env, step) in first.items():
        what, fix = _MEANINGS[bit]
        text = (
            f"The engine dropped {what} in {counted(int(counts[bit].sum()), 'row')} of "
            f"{counted(int((counts[bit] > 0).sum()), 'env')}, first in env {env} at step "
            f"{step:,}. To keep them, {rows.store.origin.remedies.get(bit, fix)}."
        )
        found.append(Finding("dropped", env, step, "health", None, text))
    return found
