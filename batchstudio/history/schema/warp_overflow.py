"""What each of MuJoCo Warp's overflow bits means for `health`, and how the user can fix it."""

import collections
import functools
import operator
from collections.abc import Mapping
from typing import Any

from batchstudio.history.schema.arrays import ArrayT, cast, namespace
from batchstudio.history.schema.state import Health

_TOO_FINE = Health.CONTACTS_DROPPED | Health.SHAPE_TOO_FINE

HEALTH_OF: Mapping[str, Health] = {
    "NEFC": Health.CONSTRAINTS_DROPPED,
    "NJMAX_NNZ": Health.CONSTRAINTS_DROPPED,
    "NVMAX": Health.CONSTRAINTS_DROPPED,
    "BROADPHASE": Health.CONTACTS_DROPPED,
    "NARROWPHASE": Health.CONTACTS_DROPPED,
    "CCD": Health.CONTACTS_DROPPED,
    # These two are limits for one pair of geoms, which a larger buffer does not raise.
    "HFIELD": _TOO_FINE,
    "EPA_HORIZON": _TOO_FINE,
    "CONTACT_MATCH": Health.SENSOR_CONTACTS_DROPPED,
    "TACTILE": Health.SENSOR_CONTACTS_DROPPED,
    # Models for training stop the solver early on purpose, in nearly every step.
    "ITERATIONS": Health(0),
    "LS_ITERATIONS": Health(0),
    # The acceleration is in the row, as `qacc_warmstart`, and is checked there.
    "BADQACC": Health(0),
}


def own_fields(data: object) -> Any:
    """Returns the object with Warp's own fields, given an `mjx.Data` or MuJoCo Warp's `Data`."""
    return getattr(data, "_impl", data)


def health(overflow: ArrayT, bits: Mapping[str, int]) -> ArrayT:
    """Returns the bits of `health` that those of `overflow` stand for.

    `bits` has the members of `OverflowType`, which differ between versions of MuJoCo Warp.
    """
    xp = namespace(overflow)
    masks: dict[Health, int] = collections.defaultdict(int)
    for name, meaning in HEALTH_OF.items():
        masks[meaning] |= int(bits.get(name, 0))
    each = [
        xp.where(overflow & mask != 0, int(meaning), 0)
        for meaning, mask in masks.items()
        if meaning
    ]
    return cast(functools.reduce(operator.or_, each), "uint8")


def remedies(naconmax: int, njmax: int) -> dict[int, str]:
    return {
        Health.CONTACTS_DROPPED: f"raise --naconmax above {naconmax}",
        Health.CONSTRAINTS_DROPPED: f"raise --njmax above {njmax}",
        Health.SHAPE_TOO_FINE: "give the height field or mesh fewer faces",
        Health.SENSOR_CONTACTS_DROPPED: "for a contact sensor, raise contact_sensor_maxmatch",
    }


def of_last_step(
    overflow: ArrayT,
    before: ArrayT,
    rows_over: ArrayT,
    contacts_over: ArrayT,
    bits: Mapping[str, int],
) -> ArrayT:
    """Returns the overflow bits that a trainer's last step is known to have set.

    Warp leaves a bit set until the env is reset, and we must not change the trainer's data. So a
    bit counts when it is new, or while the counts of the last physics step are over their limits.

    Args:
        overflow: Each env's bits.
        before: The same, one step earlier.
        rows_over: Whether each env has more constraint rows than `njmax`.
        contacts_over: Whether the batch has more contacts, or candidates, than `naconmax`.
        bits: The members of `OverflowType`.
    """
    xp = namespace(overflow)
    pool = int(bits["BROADPHASE"] | bits["NARROWPHASE"])
    still = xp.where(rows_over, int(bits["NEFC"]), 0) | xp.where(contacts_over, pool, 0)
    return overflow & (~before | still)
