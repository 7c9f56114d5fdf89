"""Decides which envs and steps of two histories are compared, and whether as pairs."""

import math
from typing import NamedTuple

import numpy as np

from batchstudio import errors
from batchstudio.history.region import Region
from batchstudio.history.store import Store

_SAME_STATE = 1e-5


class Pairing(NamedTuple):
    """The rows of each history that are compared.

    Attributes:
        is_paired: Whether both have the same envs and steps, which mostly started alike.
        note: Why they are not paired, or what is left out.
    """

    a: Region
    b: Region
    is_paired: bool
    note: str


def of(a: Store, b: Store) -> Pairing:
    """Takes stores whose rows do not change meanwhile."""
    if not math.isclose(a.origin.dt, b.origin.dt, rel_tol=1e-4):
        raise errors.Error(
            f"A step takes {a.origin.dt:g} s in the first history and {b.origin.dt:g} s in the "
            "second, so their steps cannot be compared. Run both at the same control rate."
        )
    if not a.steps or not b.steps:
        raise errors.Error("One of the histories has no rows yet.")
    steps = range(max(a.steps.start, b.steps.start), min(a.steps.stop, b.steps.stop))
    ids, in_a, in_b = np.intersect1d(a.env_ids, b.env_ids, return_indices=True)
    why = "they have no step in common" if not steps else "they have no env in common"
    if steps and len(ids):
        pair = Region(a, steps, in_a), Region(b, steps, in_b)
        # An env that differs by now may be just the one that got worse, so it stays in.
        parted = int(np.count_nonzero(~_start_alike(*pair)))
        by_seed = parted and steps.start > 0 and _seeded_alike(a, b)
        if by_seed or 2 * parted <= len(ids):
            notes = []
            if by_seed:
                notes.append(
                    "Their starting states are gone, so the envs are paired by their seed."
                )
            elif parted:
                notes.append(f"{parted:,} of the pairs differ already at step {steps[0]:,}.")
            if others := max(len(a.env_ids), len(b.env_ids)) - len(ids):
                notes.append(f"{others:,} of the envs have no partner, and are left out.")
            if a.steps != b.steps:
                notes.append("Steps that only one of the two has are left out.")
            return Pairing(*pair, True, " ".join(notes))
        why = f"their envs do not have the same states at step {steps[0]:,}"
    # The envs' failures can be compared only over equally many steps.
    count = len(steps) or min(len(a.steps), len(b.steps))
    whole = (Region(s, steps or s.steps[:count], np.arange(len(s.env_ids))) for s in (a, b))
    return Pairing(next(whole), next(whole), False, f"They are compared unpaired, because {why}.")


def _start_alike(a: Region, b: Region) -> np.ndarray:
    """Returns for each env whether it has the same state in both, at their first step."""
    agree = np.full(
        len(a.positions), a.store.layout.fields["qpos"].shape == b.store.layout.fields["qpos"].shape
    )
    for part in ("qpos", "qvel") if agree.all() else ():
        values = (
            r.store.request(np.array(r.steps[:1]), r.positions, part).result()[0] for r in (a, b)
        )
        agree &= np.isclose(next(values), next(values), _SAME_STATE, _SAME_STATE).all(axis=1)
    return agree


def _seeded_alike(a: Store, b: Store) -> bool:
    """Returns whether each env of two simulations was reset in the same way, with the same key."""

    def start(store: Store) -> tuple[object, ...]:
        origin = store.origin
        options = map(origin.recipe.get, ("keyframe", "reset_noise", "settings"))
        return origin.seed, origin.task, store.layout.fields["qpos"].shape, *options

    are_simulations = a.origin.seed is not None and a.origin.parent is b.origin.parent is None
    return are_simulations and start(a) == start(b)
