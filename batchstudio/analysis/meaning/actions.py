"""Finds what each action does: its actuator, scale, offset and gains.

Each actuator's `ctrl` is regressed on one action and on its joint's state. The model's gain, bias
and damping are then folded in, so a servo and a motor with a PD law in the script come to one law.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.caching import once_per_history
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.skeleton import HINGE, SLIDE
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.schema import channels, labels

POSITION, VELOCITY, FORCE, OTHER = "position", "velocity", "force", "other"

_MAX_LAG = 4
_MIN_ROWS = 10
_EXACT = 1e-3
# Gains that are drawn for each env leave this much of a script's PD law unexplained.
_MAX_UNEXPLAINED = 0.35
_LINEAR_DYNAMICS = tuple(
    int(getattr(mujoco.mjtDyn, f"mjDYN_{name}")) for name in ("NONE", "FILTER", "FILTEREXACT")
)


@dataclasses.dataclass(frozen=True)
class ActionMeaning:
    """What one action does to one actuator: `target = offset + scale * action`.

    Attributes:
        index: The action's position in the flattened channel `action`.
        actuator: The actuator's id.
        joint: The id of the hinge or slide that it drives, or None.
        name: That joint's name, or else the actuator's.
        control: What the target is: a `position`, `velocity` or `force` of the joint, or of the
            actuator if it has no joint. For `other`, it is the `ctrl` itself.
        scale: The change of the target for an action of 1.
        offset: The target for an action of 0.
        is_relative: Whether that is added to the joint's position or to the last target.
        lag: The steps until the action is applied. If that varies, it is the commonest.
        kp: The stiffness at the joint, in the median env.
        kd: The damping there, with the joint's own.
        in_script: Whether the gains are those of the script's own PD law, on a motor.
        smoothing: The weight of the last target in the next one, if the targets are filtered.
        accumulates: Whether a relative target is added to the last one, and not to the position.
    """

    index: int
    actuator: int
    joint: int | None
    name: str
    control: str
    scale: float
    offset: float
    is_relative: bool
    lag: int
    kp: float
    kd: float
    in_script: bool
    smoothing: float = 0.0
    accumulates: bool = False


class _Law(NamedTuple):
    """`ctrl = offset + scale * action + the sum of each weight times what it is named for`."""

    action: int
    lag: int
    scale: float
    offset: float
    weights: dict[str, float]
    unexplained: float


@once_per_history
def of(history: BaseHistory) -> tuple[ActionMeaning, ...]:
    """Returns a meaning for each actuator whose `ctrl` the actions explain, by actuator."""
    store = history.store
    if "action" not in store.layout.fields or not store.steps:
        return ()
    rows, model = Excerpt(store), store.origin.models.nominal
    # An actuator with several inputs has no such law.
    if not rows["action"].size or rows["ctrl"].shape[2] != len(model.actuator_trntype):
        return ()
    with np.errstate(all="ignore"):
        fitter, gains = _Fitter(rows), _median_gains(rows)
        laws = ((each, fitter.law(each)) for each in range(model.nu))
        return tuple(_meaning(model, gains, each, law) for each, law in laws if law is not None)


class _Fitter:
    """Fits the law of one actuator after another."""

    def __init__(self, rows: Excerpt) -> None:
        self._model = rows.origin.models.nominal
        self._qpos, self._qvel, self._ctrl = rows["qpos"], rows["qvel"], rows["ctrl"]
        self._first_ctrl = self._ctrl
        if channels.CTRL_SUBSTEPS in rows and rows[channels.CTRL_SUBSTEPS].size >= self._ctrl.size:
            self._first_ctrl = rows[channels.CTRL_SUBSTEPS][..., : self._model.nu]
        action = rows["action"]
        self._reach = rows.reach(_MAX_LAG)
        self._is_usable = rows.is_sound & (rows.age >= self._reach)
        self._actions = np.stack([earlier(action, lag) for lag in range(self._reach + 1)], axis=2)
        self._search = _centred(self._actions.reshape(*action.shape[:2], -1), self._is_usable)
        self._squares = np.square(self._search).sum(axis=0)

    def law(self, actuator: int) -> _Law | None:
        """Returns the simplest law that fits, or None."""
        best = None
        for ctrl, others in self._forms(actuator):
            index, lag = self._best_action(actuator, ctrl, others)
            law = self._fit(ctrl, others, index, np.full(ctrl.shape, lag))
            if not others and self._reach and (law is None or law.unexplained > _EXACT):
                law = self._with_random_delay(ctrl, index) or law
            if law is not None and (best is None or law.unexplained < best.unexplained / 2):
                best = law
            if best is not None and best.unexplained < _EXACT:
                break
        return best if best is not None and best.unexplained < _MAX_UNEXPLAINED else None

    def _forms(self, actuator: int) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Yields a `ctrl`, and what beside the action a script may compute it from."""
        ctrl = self._ctrl[..., actuator]
        if self._is_usable.sum() < _MIN_ROWS or not np.isfinite(ctrl[self._is_usable]).all():
            return
        yield ctrl, {}
        if self._reach:
            yield ctrl, {"ctrl": earlier(ctrl, 1)}
        if (joint := _joint_of(self._model, actuator)) is None:
            return
        q = self._qpos[..., self._model.jnt_qposadr[joint]]
        v = self._qvel[..., self._model.jnt_dofadr[joint]]
        if self._reach:
            yield self._first_ctrl[..., actuator], {"q": earlier(q, 1), "v": earlier(v, 1)}
        # A law that runs at every physics step last saw the state of one such step ago.
        yield ctrl, {"q": q - self._model.opt.timestep * v, "v": v}

    def _best_action(
        self, actuator: int, ctrl: np.ndarray, others: dict[str, np.ndarray]
    ) -> tuple[int, int]:
        """Returns the action and the lag with the highest partial correlation."""
        columns = _centred(np.stack([*others.values(), ctrl], axis=2), self._is_usable)
        basis = np.linalg.qr(np.nan_to_num(columns))[0]
        along = np.square(basis.T @ self._search)
        scores = along[-1] / np.maximum(self._squares - along[:-1].sum(axis=0), 1e-30)
        scores = np.nan_to_num(scores).reshape(self._reach + 1, -1)
        # Of actions that are equal, as in a scripted gait, it is most likely the one in its place.
        scores[:, actuator : actuator + 1] += 1e-9
        lag, index = np.unravel_index(scores.argmax(), scores.shape)
        return int(index), int(lag)

    def _with_random_delay(self, ctrl: np.ndarray, index: int) -> _Law | None:
        """Returns the law that is exact if each row has a lag of its own, if there is one."""
        actions, is_used = self._actions[..., index], self._is_usable
        # Such a delay shrinks a regression's scale, but changes neither the spread nor the mean.
        given, made = actions[is_used, 0], ctrl[is_used]
        sign = np.sign((made - made.mean()) @ actions[is_used].sum(axis=1))
        scale = sign * made.std() / given.std()
        offset, law = made.mean() - scale * given.mean(), None
        for _ in range(4):
            lags = np.abs(ctrl[..., None] - offset - scale * actions).argmin(axis=2)
            law = self._fit(ctrl, {}, index, lags)
            if law is None or not _EXACT < law.unexplained < 0.2:
                break
            scale, offset = law.scale, law.offset
        # What is left then is an encoder's bias, which has misled the choice in a few rows.
        return law if law is not None and law.unexplained < 0.05 else None

    def _fit(
        self, ctrl: np.ndarray, others: dict[str, np.ndarray], index: int, lags: np.ndarray
    ) -> _Law | None:
        """Fits a law, given the action's lag in each row."""
        action = np.take_along_axis(self._actions[..., index], lags[..., None], axis=2)[..., 0]
        columns = np.dstack([action, *others.values(), ctrl])
        is_free = self._is_usable & np.isfinite(columns).all(axis=2)
        # A clipped `ctrl` stays at the highest or lowest value of its env. A switch has no others.
        low = np.where(is_free, ctrl, np.inf).min(axis=0)
        high = np.where(is_free, ctrl, -np.inf).max(axis=0)
        is_inside = is_free & (ctrl > low) & (ctrl < high)
        is_used = is_inside if is_inside.sum() >= _MIN_ROWS else is_free
        best = _regress(columns, is_used)
        # An action that is clipped before it is added to something leaves no such trace.
        is_small = is_used & (np.abs(action) < 1)
        if best is not None and best[1] > _EXACT and (small := _regress(columns, is_small)):
            best, is_used = (small, is_small) if small[1] < best[1] / 2 else (best, is_used)
        if best is None:
            return None
        if best[1] > _MAX_UNEXPLAINED / 2 and "v" in others:
            best, is_used = _below_a_motors_curve(columns, is_used) or (best, is_used)
        weights, unexplained = best
        misses = ctrl - columns[..., :-1] @ weights
        offset, scale = float(np.median(misses[is_used])), float(weights[0])
        # The action must matter. A `ctrl` that only follows the state is not its doing.
        effect = abs(scale) * action[is_used].std()
        if not effect > 1.5 * max(unexplained, _EXACT) * ctrl[is_used].std():
            return None
        named = dict(zip(others, weights[1:].tolist(), strict=True))
        lag = int(np.bincount(lags[is_used]).argmax())
        return _Law(index, lag, scale, offset, named, unexplained)


def _centred(values: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    """Returns the used rows of `[steps, envs, n]` as `[rows, n]`, less the mean of their env."""
    kept = np.where(is_used[..., None], values, 0)
    means = kept.sum(axis=0) / np.maximum(is_used.sum(axis=0), 1)[:, None]
    return (kept - means)[is_used]


def _regress(columns: np.ndarray, is_used: np.ndarray) -> tuple[np.ndarray, float] | None:
    """Returns the weights that give the last column from the others, and the share they miss."""
    # Each env's own mean takes up one row.
    if is_used.sum() - is_used.any(axis=0).sum() < columns.shape[2] + _MIN_ROWS // 2:
        return None
    values = _centred(columns, is_used)
    inputs, output = values[:, :-1], values[:, -1]
    if not output.std() > 1e-6 * np.abs(columns[is_used, -1]).max():
        return None
    weights = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ output, rcond=1e-12)[0]
    return weights, float((output - inputs @ weights).std() / output.std())


def _below_a_motors_curve(
    columns: np.ndarray, is_used: np.ndarray
) -> tuple[tuple[np.ndarray, float], np.ndarray] | None:
    """Returns a regression that is exact for the rows of a slow joint and a small force, and those.

    A DC motor's limit falls with its speed, so a force that it clips looks like any other.
    """
    speed, force = np.abs(columns[..., -2]), np.abs(columns[..., -1])
    is_slow = is_used & (speed <= np.median(speed[is_used]))
    is_weak = is_slow & (force < 0.5 * force[is_used].max())
    found = _regress(columns, is_weak)
    return (found, is_weak) if found is not None and found[1] < _EXACT else None


def _joint_of(model: mujoco.MjModel, actuator: int) -> int | None:
    joint = int(skeleton.joint_of_actuator(model)[actuator])
    return joint if joint >= 0 and model.jnt_type[joint] in (HINGE, SLIDE) else None


def _median_gains(rows: Excerpt) -> dict[str, np.ndarray]:
    models = rows.origin.models
    fields = models.fields_of(rows.envs, rows.steps[-1])
    names = "actuator_gainprm", "actuator_biasprm", "actuator_gear", "dof_damping"
    return {name: np.median(models.per_row(name, fields), axis=0) for name in names}


def _meaning(
    model: mujoco.MjModel, gains: dict[str, np.ndarray], actuator: int, law: _Law
) -> ActionMeaning:
    """Folds the actuator's own law into the script's."""
    joint = _joint_of(model, actuator)
    gears = gains["actuator_gear"][:, 0] if joint is not None else np.ones(model.nu)
    is_affine = model.actuator_biastype == int(mujoco.mjtBias.mjBIAS_AFFINE)
    bias = gains["actuator_biasprm"][:, :3] * is_affine[:, None]
    gear = gears[actuator]
    gain = gear * gains["actuator_gainprm"][actuator, 0]
    own_kp, own_kd = -(gear**2) * bias[actuator, 1:]
    script_kp, script_kd = (-gain * law.weights.get(name, 0) for name in ("q", "v"))
    memory = law.weights.get("ctrl", 0)
    is_relative = bool(memory > 0.99 or (own_kp > 0 and abs(script_kp / own_kp + 1) < 0.05))
    # A filter's scale and offset are those at which it settles.
    settled = 1 if is_relative else 1 / (1 - memory)
    scale, offset = settled * gain * law.scale, settled * gain * law.offset
    offset += 0 if is_relative else gear * bias[actuator, 0]
    kp, kd = (own_kp, own_kd) if is_relative else (own_kp + script_kp, own_kd + script_kd)
    # The rounding of a fit must not turn a velocity servo into a position servo.
    is_stiff = kp > 0 and kp > 1e-3 * kd
    control, divisor = (POSITION, kp) if is_stiff else (VELOCITY, kd) if kd > 0 else (FORCE, 1)
    is_linear = model.actuator_gaintype[actuator] == int(mujoco.mjtGain.mjGAIN_FIXED)
    if not (is_linear and gain and model.actuator_dyntype[actuator] in _LINEAR_DYNAMICS):
        control, scale, offset, divisor = OTHER, law.scale, law.offset, 1
    if control in (FORCE, OTHER):
        kp = kd = 0
    elif joint is not None:
        # A second actuator on the joint may be the D of a PD law.
        twins = np.flatnonzero(skeleton.joint_of_actuator(model) == joint)
        kd -= sum(gears[each] ** 2 * bias[each, 2] for each in twins if each != actuator)
        kd += gains["dof_damping"][model.jnt_dofadr[joint]]
    kind, number = ("actuator", actuator) if joint is None else ("joint", joint)
    return ActionMeaning(
        index=law.action,
        actuator=actuator,
        joint=joint,
        name=labels.name_of(model, kind, number),
        control=control,
        scale=float(scale / divisor),
        offset=float(offset / divisor),
        is_relative=is_relative,
        lag=law.lag,
        kp=float(kp) if control == POSITION else 0.0,
        kd=float(kd),
        in_script="q" in law.weights and not is_relative,
        smoothing=0.0 if is_relative else float(memory),
        accumulates=bool(memory > 0.99),
    )
