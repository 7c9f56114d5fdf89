"""`Pair`: a deployment and its training, with their joints matched by name."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import WARNING, Finding
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import labels

MISMATCH = "mismatch"
# In so many steps, a delay of one can still be seen.
_SHOWN_STEPS = 50


def mismatch(
    topic: str,
    impact: float,
    text: str,
    severity: str = WARNING,
    shown: Sequence[evidence.Lines] = (),
    **values: object,
) -> Finding:
    """Returns one difference.

    Args:
        topic: Which difference it is, such as `obs/scale/joint_vel`.
        impact: How likely it is to matter, from 0 for hardly to 1 for a sure fall.
        text: Both sides' values, and what to do.
        severity: `fault` is for a wrong convention, which no one chooses.
        shown: What `Pair.lines` has made for the window.
        **values: The numbers of the text. Both sides' are `training` and `deployment`.
    """
    values["impact"] = round(float(impact), 3)
    title = "Not as in training"
    return Finding(
        MISMATCH, severity, text, values=values, title=title, topic=topic, evidence=shown
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Pair:
    """What is compared.

    Attributes:
        deployment: The rows of one env.
        clips: Rows of the training, the newest first. There is at least one.
    """

    deployment: BaseHistory
    clips: Sequence[BaseHistory]

    @property
    def training(self) -> BaseHistory:
        return self.clips[0]

    @property
    def own_model(self) -> mujoco.MjModel:
        """The deployment's nominal model."""
        return self.deployment.store.origin.models.nominal

    @property
    def trained_model(self) -> mujoco.MjModel:
        return self.training.store.origin.models.nominal

    @property
    def clips_of_its_model(self) -> list[BaseHistory]:
        """Those with rows of the newest model. A run may have been resumed with another."""
        names = self.trained_model.names
        return [c for c in self.clips if c.steps and c.store.origin.models.nominal.names == names]

    @functools.cached_property
    def joints(self) -> dict[int, int]:
        """The deployment's id of each of training's hinges and slides that it has too."""
        own, trained = (
            {j: labels.name_of(model, "joint", j) for j in skeleton.scalar_joints(model).tolist()}
            for model in (self.own_model, self.trained_model)
        )
        return matched(trained, own)

    def lines(
        self,
        title: str,
        values: Mapping[str, np.ndarray],
        first_step: int | None = None,
        levels: Mapping[str, float] | None = None,
    ) -> evidence.Lines:
        """Returns some lines of the deployment, around the step at which the first two differ most.

        They begin at `first_step`, or else with the deployment's rows.
        """
        steps = self.deployment.steps
        padded = np.full((len(values), len(steps)), np.nan)
        start = 0 if first_step is None else steps.index(first_step)
        for line, own in zip(padded, values.values(), strict=True):
            line[start : start + len(own)] = own
        # Where no difference is known, a row that has a value counts.
        sizes = np.nan_to_num(np.ptp(padded[:2], axis=0)) + np.isfinite(padded[0])
        named = dict(zip(values, padded, strict=True))
        return evidence.lines(
            self.deployment, sizes.argmax(), 0, title, named, levels, _SHOWN_STEPS
        )


def matched(first: dict[int, str], second: dict[int, str]) -> dict[int, int]:
    """Pairs ids by their names, whatever their case, their prefix or a suffix such as `_joint`."""
    found: dict[int, int] = {}
    for form in (str, _bare, lambda name: _bare(name.rpartition("/")[2]), None):
        left = {id_: name for id_, name in first.items() if id_ not in found}
        right = {id_: name for id_, name in second.items() if id_ not in found.values()}
        ours, theirs = (
            _unique(_without_common_prefix(side) if form is None else side, form or _bare)
            for side in (left, right)
        )
        found |= {ours[name]: theirs[name] for name in ours.keys() & theirs.keys()}
    return dict(sorted(found.items()))


def _bare(name: str) -> str:
    return re.sub(r"[\W_]+|joint$|link$", "", name.lower())


def _unique(names: dict[int, str], form: Callable[[str], str]) -> dict[str, int]:
    forms = [form(name) for name in names.values()]
    return {name: id_ for id_, name in zip(names, forms, strict=True) if forms.count(name) == 1}


def _without_common_prefix(names: dict[int, str]) -> dict[int, str]:
    """Takes off the words with which all names begin, such as `go1_`."""
    words = zip(*(re.findall(r"[^\W_]*[\W_]", name) for name in names.values()), strict=False)
    shared = "".join(each[0] for each in itertools.takewhile(lambda w: len({*w}) == 1, words))
    return {id_: name.removeprefix(shared) for id_, name in names.items()}


def short(name: str) -> str:
    """Returns a joint's name without what a scene has put before it, and without `_joint`."""
    return name.rpartition("/")[2].removesuffix("_joint") or name
