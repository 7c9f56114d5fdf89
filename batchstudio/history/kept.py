"""`Kept`, which says why a run has kept a clip. It goes with every copy of the clip's rows."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any


@dataclasses.dataclass(frozen=True, eq=False)
class Kept:
    """Why a run has kept a clip, and where to look in it.

    Attributes:
        why: `periodic`, `dip` or `incident`.
        step: The step at which to begin to look.
        envs: The envs that were picked for how they did, the worst first.
        describe: Returns `finding`. Judging a dip reads other clips, so it is done only on demand.
        is_in_run: Whether the rows were opened through their run, whose checks explain them too.
    """

    why: str
    step: int
    envs: Sequence[int]
    describe: Callable[[], Mapping[str, Any] | None]
    is_in_run: bool = False

    @functools.cached_property
    def finding(self) -> Mapping[str, Any] | None:
        """For a dip's clip, the fields of the run's finding of that dip."""
        return self.describe()

    def envs_among(self, ids: Collection[int]) -> list[int]:
        """Returns those of `envs` that a copy still has."""
        return [env for env in self.envs if env in ids]

    def to_json(self) -> dict[str, Any]:
        return {"why": self.why, "step": self.step, "envs": [*self.envs], "finding": self.finding}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Kept":
        envs, finding = [int(env) for env in stored["envs"]], stored.get("finding")
        return cls(str(stored["why"]), int(stored["step"]), envs, lambda: finding)
