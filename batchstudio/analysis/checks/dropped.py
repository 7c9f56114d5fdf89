"""Finds the rows in which the engine dropped contacts or constraints."""

from collections.abc import Iterator

import numpy as np

from batchstudio.analysis import numerics
from batchstudio.analysis.checks.registry import FAULT, Finding, check
from batchstudio.analysis.wording import counted
from batchstudio.history.base_history import BaseHistory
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


@check(
    title="Dropped by the engine",
    plot="health",
    overlay="contacts",
    order=12,
    clips="incidents",
    every_env=True,
)
def dropped(history: BaseHistory, env: int | None) -> Iterator[Finding]:
    """Yields a finding for each of the engine's buffers that was full."""
    rows = Region.of(history.store, env)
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
                row, column = numerics.highest(is_set)
                first[bit] = int(rows.envs[column]), int(steps[row])
    for bit, place in first.items():
        what, fix = _MEANINGS[bit]
        num_rows, num_envs = int(counts[bit].sum()), int((counts[bit] > 0).sum())
        text = (
            f"The engine dropped {what} in {counted(num_rows, 'row')} of "
            f"{counted(num_envs, 'env')}, first in env {place[0]} at step {place[1]:,}. To keep "
            f"them, {rows.store.origin.remedies.get(bit, fix)}."
        )
        values = {"rows": num_rows, "envs": num_envs}
        topic = str(bit.name).lower().removesuffix("_dropped")
        # What has lost its contacts sinks.
        symptoms = "penetration/sinks", "penetration/through"
        yield Finding("dropped", FAULT, text, *place, values=values, topic=topic, explains=symptoms)
