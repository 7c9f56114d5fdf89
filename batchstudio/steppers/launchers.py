"""Impulse launchers: each kicks a body, or throws it at a target."""

import copy
import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.base import validation
from batchstudio.history.schema import labels, state
from batchstudio.steppers.batch import Batch

_PREFIX = "launcher/"


@dataclasses.dataclass(frozen=True)
class Launcher:
    """An impulse at a body's centre of mass. Give it either the impulse or a target to hit.

    Attributes:
        body: The body's name.
        impulse: In newton seconds, in the world frame.
        target: A point in the world frame, or another body's name.
        seconds: How long the flight to the target takes.
    """

    body: str
    _: dataclasses.KW_ONLY
    impulse: Sequence[float] | None = None
    target: Sequence[float] | str | None = None
    seconds: float = 0.5

    def __post_init__(self) -> None:
        who = f"The launcher of {self.body!r}"
        if (self.impulse is None) == (self.target is None):
            raise errors.Error(f"{who} needs either an impulse or a target.")
        if not validation.not_negative(f"{who}: seconds", self.seconds):
            raise errors.Error(f"{who} needs more than 0 seconds.")
        if not isinstance(self.target, str):
            name = "impulse" if self.target is None else "target"
            try:
                vector = np.asarray_chkfinite(getattr(self, name), float).reshape(3)
            except (TypeError, ValueError) as error:
                raise errors.Error(f"{who} needs 3 finite numbers as its {name}.") from error
            object.__setattr__(self, name, tuple(vector.tolist()))


def of_model(model: mujoco.MjModel) -> tuple[Launcher, ...]:
    """Returns the launchers that the model defines in `<custom>`.

    An entry is named `launcher/BODY/impulse` or `launcher/BODY/target`. If a target has a fourth
    number, that is the flight time in seconds.
    """
    entries: dict[str, Any] = {}
    for index, name in enumerate(labels.given_names(model, "numeric")):
        entries[name] = model.numeric(index).data.tolist()
    texts = labels.read_names(model.text_data, model.text_adr)
    entries.update(zip(labels.given_names(model, "text"), map(str.strip, texts), strict=True))
    found = []
    for name, value in entries.items():
        if name.startswith(_PREFIX):
            body, _, kind = name.removeprefix(_PREFIX).rpartition("/")
            validation.names_among(f"ending of {name}:", [kind], ["impulse", "target"])
            timed = kind == "target" and isinstance(value, list) and len(value) == 4
            given: dict[str, Any] = (
                {kind: value[:3], "seconds": value[3]} if timed else {kind: value}
            )
            found.append(Launcher(body, **given))
    return checked(model, found)


def checked(model: mujoco.MjModel, launchers: Iterable[Launcher]) -> tuple[Launcher, ...]:
    """Returns the launchers as a tuple, and refuses any that does not suit the model."""
    launchers = tuple(launchers)
    names = labels.given_names(model, "body")
    for launcher in launchers:
        if not isinstance(launcher, Launcher):
            raise errors.Error(f"A launcher must be a bs.Launcher, not {launcher!r}.")
        named = [each for each in (launcher.body, launcher.target) if isinstance(each, str)]
        validation.names_among("body for a launcher:", [launcher.body, *named], filter(None, names))
        if model.body_treeid[names.index(launcher.body)] < 0:
            raise errors.Error(
                f"The body {launcher.body!r} has no joint, so it cannot be launched."
            )
    return launchers


def fire(batch: Batch, launchers: Sequence[Launcher], envs: np.ndarray) -> None:
    """Applies the launchers to `qvel` in the newest row of some envs. Skips diverged envs."""
    store = batch.store
    models = store.origin.models
    model = copy.copy(models.nominal) if models.fields else models.nominal
    data = mujoco.MjData(model)
    with store.lock:
        rows = store.request(np.array([store.steps[-1]]), envs).result()[0]
        for index in np.flatnonzero(rows["health"] & state.DIVERGED == 0):
            models.apply_fields(model, int(store.env_ids[envs[index]]))
            state.load(model, data, rows[index, ...])
            for launcher in launchers:
                data.qvel += _kick(model, data, launcher)
            rows["qvel"][index] = data.qvel
        batch.amend(envs, {"qvel": rows["qvel"]})


def _kick(model: mujoco.MjModel, data: mujoco.MjData, launcher: Launcher) -> np.ndarray:
    """Returns the change in `qvel` that the launcher causes."""
    body = model.body(launcher.body).id
    jacobian = np.zeros((3, model.nv))
    # The change in `qvel` for a unit impulse along each world axis.
    response = np.zeros((3, model.nv))
    mujoco.mj_jacBodyCom(model, data, jacobian, None, body)
    mujoco.mj_solveM(model, data, response, jacobian)
    target = launcher.target
    if target is None:
        return np.array(launcher.impulse) @ response
    aim = data.body(target).xipos if isinstance(target, str) else np.array(target)
    no_gravity = model.opt.disableflags & int(mujoco.mjtDisableBit.mjDSBL_GRAVITY)
    gravity = np.zeros(3) if no_gravity else model.opt.gravity
    seconds = launcher.seconds
    velocity = (aim - data.xipos[body]) / seconds - gravity * seconds / 2
    # A body that is not free comes as near to that velocity as its joints allow.
    impulse = np.linalg.lstsq(jacobian @ response.T, velocity - jacobian @ data.qvel, 1e-9)[0]
    return impulse @ response
