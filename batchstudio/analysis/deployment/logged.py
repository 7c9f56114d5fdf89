"""Holds the targets and torques in a robot's log against training's PD law.

A log is noisy, and its columns are not taken at quite the same moment. So a difference counts only
where training's own law misses by well over the noise, which is what the best law still misses.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks.evidence import Lines
from batchstudio.analysis.checks.registry import FAULT, Finding, not_examined
from batchstudio.analysis.deployment import models
from batchstudio.analysis.deployment.pair import Pair, mismatch
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.meaning.excerpt import earlier
from batchstudio.analysis.measures import drives, reading
from batchstudio.analysis.wording import listed
from batchstudio.history.schema import channels, labels

_OVER_NOISE = 1.5
_MIN_ROWS, _MAX_ROWS, _MIN_CHANGES = 12, 2000, 8
# The seconds by which a sensor may be off, and by which a target may be logged early or late.
_SKEW, _TARGET_SKEW = 0.005, 0.02
_SAME_GAIN = 1.2
# A law that leaves more than this share of the torque's motion is no PD law of these columns.
_MAX_UNEXPLAINED, _LEAST_NOISE = 0.45, 0.01
_MOVES, _FAR = 0.01, 0.15


class _Joint(NamedTuple):
    """A joint's columns, and what training gave it.

    Attributes:
        torque: It is NaN if it was not logged.
        kp: The least and the greatest stiffness among training's envs.
        kd: The same of the damping. A model may have the motor's damping in its joint, so the
            least is without the joint's own, and the greatest is with it.
        inertia: The joint's inertia in training's model.
        targets: Nearly the lowest and the highest target in training.
    """

    name: str
    position: np.ndarray
    velocity: np.ndarray
    target: np.ndarray
    torque: np.ndarray
    kp: tuple[float, float]
    kd: tuple[float, float]
    inertia: float
    targets: tuple[float, float]


class _Gains(NamedTuple):
    """A joint's fitted gains, and whether training's own could not have given its torques."""

    joint: _Joint
    kp: float
    kd: float
    differ: bool


def findings(pair: Pair) -> Iterator[Finding]:
    """Yields what a log's targets and torques show. Other rows give nothing."""
    if not (logged := pair.deployment.store.origin.logged):
        return
    if channels.JOINT_TARGET not in pair.deployment.channels:
        yield not_examined(
            "The control rate, the gains and the targets were not examined: the log has no "
            "targets. Log the position that is sent to each joint, as in a column knee_target."
        )
        return
    joints, lacking = _joints(pair)
    if not joints or len(pair.deployment.steps) < _MIN_ROWS:
        yield not_examined(
            f"The log's targets were not examined. That takes {_MIN_ROWS} rows with the position "
            "and the target of a joint whose position the policy sets in training."
        )
        return
    if lacking:
        yield not_examined(
            f"The targets and gains of {listed(lacking)} were not examined: the log lacks the "
            "position or the target."
        )
    log = _LogFitter(pair, joints, has_velocities="joint_vel" in logged)
    yield from log.rate(pair.training.dt)
    # Each of these mistakes would show in the later tests too.
    if found := [*_degrees(pair, joints)] or [*log.wiring()]:
        yield from found
        yield not_examined(
            "The gains were not examined, since the targets are not the joints' own."
        )
        return
    yield from _far_targets(pair, joints)
    yield from log.gains()


def _joints(pair: Pair) -> tuple[list[_Joint], list[str]]:
    """Returns the joints that follow a target in training, and the names of those the log lacks."""
    rows, model, trained = pair.deployment, pair.own_model, drives.drives_of(pair.training)
    if trained is None:
        return [], []
    qpos, qvel, targets = (
        reading.floats(rows, name)[:, 0] for name in ("qpos", "qvel", channels.JOINT_TARGET)
    )
    torques = np.full_like(targets, np.nan)
    if channels.JOINT_TORQUE in rows.channels:
        torques = reading.floats(rows, channels.JOINT_TORQUE)[:, 0]
    unlogged = rows.store.origin.unlogged_joints
    columns = {joint: at for at, joint in enumerate(skeleton.scalar_joints(model).tolist())}
    damping = reading.model_field(pair.training, "dof_damping")
    found, lacking = [], []
    for drive, (joint, law) in enumerate(
        zip(trained.joints.tolist(), trained.meanings, strict=True)
    ):
        if not trained.kp[:, drive].any() or np.isnan(trained.target[..., drive]).all():
            continue
        own = pair.joints.get(joint)
        name = trained.names[drive] if own is None else labels.name_of(model, "joint", own)
        if (
            own is None
            or name in unlogged
            or np.isfinite(targets[:, columns[own]]).sum() < _MIN_ROWS
        ):
            lacking.append(name)
            continue
        kp, kd = trained.kp[:, drive], trained.kd[:, trained.joints == joint].sum(axis=1)
        passive = damping[:, trained.model.jnt_dofadr[joint]]
        # The gains of a script's law were fitted, and are less exact than a model's.
        doubt = 1.25 if law and law.in_script and law.control == actions.POSITION else 1
        low, high = np.nanquantile(trained.target[..., drive], [0.002, 0.998])
        found.append(
            _Joint(
                name,
                qpos[:, model.jnt_qposadr[own]],
                qvel[:, model.jnt_dofadr[own]],
                targets[:, columns[own]],
                torques[:, columns[own]],
                (kp.min() / doubt, kp.max() * doubt),
                (max(kd.min(), 0) / doubt, (kd + passive).max() * doubt),
                trained.model.dof_M0[trained.model.jnt_dofadr[joint]],
                (low, high),
            )
        )
    return found, lacking


def _degrees(pair: Pair, joints: Sequence[_Joint]) -> Iterator[Finding]:
    sizes = np.array([[np.nanmedian(np.abs(q)) for q in (j.target, j.position)] for j in joints])
    reach = np.array([np.abs(joint.targets).max() for joint in joints])
    ratio = sizes[:, 0].sum() / max(sizes[:, 1].sum(), 1e-9)
    if 25 < ratio < 250 and np.mean(sizes[:, 0] > 2 * reach) >= 0.5:
        joint = joints[int(sizes[:, 0].argmax())]
        yield mismatch(
            "target/units",
            1,
            f"The log's targets are about {ratio:.0f} times its positions, as if they were in "
            f"degrees. {_target_text(joint)} Send radians, or if only the log has degrees, end the "
            "names of those columns in _deg.",
            FAULT,
            [_against_range(pair, joint)],
            training=joint.targets,
            deployment=np.nanmedian(joint.target),
        )


def _far_targets(pair: Pair, joints: Sequence[_Joint]) -> Iterator[Finding]:
    """The robot may sit or stand up for a while, so half of the rows must be outside."""
    beyond = np.array(
        [np.nanmedian(np.abs(joint.target - joint.target.clip(*joint.targets))) for joint in joints]
    )
    if far := [joints[at] for at in np.argsort(-beyond) if beyond[at] > _FAR]:
        names = [joint.name for joint in far]
        yield mismatch(
            "target/range",
            min(0.4 + beyond.max(), 0.9),
            f"Most targets of {listed(names)} are far outside those of training. "
            f"{_target_text(far[0])} Check the script's default pose, its action scale and its "
            "order of joints.",
            shown=[_against_range(pair, far[0])],
            training=far[0].targets,
            deployment=np.nanmedian(far[0].target),
            names=names,
        )


def _against_range(pair: Pair, joint: _Joint) -> Lines:
    levels = {"training's highest": joint.targets[1], "training's lowest": joint.targets[0]}
    return pair.lines(f"The target of {joint.name}", {"the log": joint.target}, levels=levels)


def _target_text(joint: _Joint) -> str:
    low, middle, high = np.nanquantile(joint.target, [0.05, 0.5, 0.95])
    return (
        f"Training gives {joint.name} targets from {joint.targets[0]:.3g} to "
        f"{joint.targets[1]:.3g}, and the log from {low:.3g} to {high:.3g}, around {middle:.3g}."
    )


class _LogFitter:
    """Fits laws to the joints of a log."""

    def __init__(self, pair: Pair, joints: list[_Joint], has_velocities: bool) -> None:
        self._pair, rows = pair, pair.deployment
        self._joints, self._dt, self._has_velocities = joints, rows.dt, has_velocities
        self._time = reading.floats(rows, "time")[:, 0, 0]
        self._targets = np.transpose([joint.target for joint in joints])
        most = max(round(_TARGET_SKEW / self._dt), 1)
        self._lags = sorted({round(share * most) for share in np.linspace(-1, 1, 21)})
        # Rows next to a gap or to an end of the log have no neighbours to compare with.
        is_gap = np.diff(self._time, prepend=-np.inf, append=np.inf) > 2.5 * self._dt
        is_near = np.lib.stride_tricks.sliding_window_view(np.pad(is_gap, most - 1), 2 * most)
        usable = np.flatnonzero(~is_near.any(axis=1))
        spread = np.random.default_rng(0).permutation(usable)[:_MAX_ROWS]
        self._rows, self._horizon = np.sort(spread), most

    def rate(self, trained: float) -> Iterator[Finding]:
        steps = np.nan_to_num(np.abs(np.diff(self._targets, axis=0)))
        busiest = steps[:, np.count_nonzero(steps, axis=0).argmax()]
        # While the robot stands still, the log's rounding hides most changes.
        is_clear = busiest[busiest > 0] > 5 * steps[steps > 0].min(initial=np.inf)
        # A change may have been lost where rows are missing.
        gaps = np.cumsum(np.diff(self._time) > 1.5 * np.median(np.diff(self._time)))[busiest > 0]
        is_usable = is_clear[1:] & is_clear[:-1] & (np.diff(gaps) == 0)
        intervals = np.sort(np.diff(self._time[1:][busiest > 0])[is_usable])
        if len(intervals) < _MIN_CHANGES:
            yield not_examined(
                "The control rate was not examined: the log's targets hardly change."
            )
            return
        # The usual interval is that in which most time is spent, since a script may ramp the
        # targets in every row while the robot stands up. A pause counts for little.
        spent = np.cumsum(np.minimum(intervals, 5 * max(trained, self._dt)))
        usual = intervals[np.searchsorted(spent, spent[-1] / 2)]
        is_near = np.abs(intervals - usual) < max(1.6 * self._dt, usual / 2)
        period = float(intervals[is_near].mean())
        is_every_row = period < 1.05 * self._dt
        if is_every_row and period > trained / 1.1:
            if period > 1.1 * trained:
                yield not_examined(
                    f"The control rate was not examined: the log has {1 / self._dt:.3g} rows a "
                    f"second, and training calls the policy {1 / trained:.3g} times. "
                    "Log more often."
                )
        elif abs(period - trained) > 0.05 * trained + self._dt / is_near.sum():
            advice = "That is how often the log's targets change."
            if is_every_row:
                advice += (
                    " They do so in every row, so the script may also interpolate or filter them, "
                    "while training holds each one."
                )
            yield from models.rate_finding(trained, period, advice)

    def wiring(self) -> Iterator[Finding]:
        """Yields the joints that follow another's target, and those that follow the opposite."""
        follows = {at: found for at in range(len(self._joints)) if (found := self._followed(at))}
        names = [joint.name for joint in self._joints]
        # If a joint has another's target, then that one cannot have its own.
        if moved := {at: to for at, (to, _) in follows.items() if to != at and to in follows}:
            first, to = next(iter(moved.items()))
            others = [f"{names[at]} that of {names[each]}" for at, each in moved.items()][1:]
            yield mismatch(
                "target/order",
                0.95,
                f"In training each joint follows its own target. In the log, {names[first]} "
                f"follows that of {listed([names[to], *others])}. Check the order in which the "
                "script sends the targets to the motors, and the names of the log's columns.",
                FAULT,
                [self._against_targets(first, to)],
                training=[names[at] for at in moved],
                deployment=[names[at] for at in moved.values()],
            )
        elif flipped := [names[at] for at, found in follows.items() if found == (at, -1)]:
            yield mismatch(
                "target/sign",
                0.9,
                f"In training each joint moves towards its target. In the log, {listed(flipped)} "
                "moved the opposite way. Check the direction of the motor and of its encoder.",
                FAULT,
                [self._against_targets(names.index(flipped[0]))],
                training=1,
                deployment=-1,
                names=flipped,
            )

    def _against_targets(self, at: int, *others: int) -> Lines:
        joint = self._joints[at]
        values = {"position": joint.position, "its own target": joint.target}
        values |= {f"{self._joints[e].name}'s target": self._joints[e].target for e in others}
        return self._pair.lines(f"The joint {joint.name}", values)

    def _against_law(self, gains: _Gains) -> Lines:
        """Of training's gains, it takes those that are nearest to the log's."""
        joint = gains.joint
        kp, kd = np.clip(gains.kp, *joint.kp), np.clip(gains.kd, *joint.kd)
        trained = kp * (joint.target - joint.position) - kd * joint.velocity
        values = {"the log": joint.torque, "with training's gains": trained}
        return self._pair.lines(f"The torque of {joint.name}", values)

    def _followed(self, at: int) -> tuple[int, int] | None:
        """Returns the target that a joint follows and its sign, unless its own may be that."""
        joint = self._joints[at]
        if not np.nanstd(joint.target) > _MOVES:
            return None
        # Without torques, the effect of a target is where the joint is a little later.
        has_torque = np.isfinite(joint.torque).any()
        effect = joint.torque if has_torque else earlier(joint.position, -self._horizon)
        state = np.transpose([np.ones(len(effect)), joint.position, joint.velocity])
        rows = self._usable(joint, effect)
        if len(rows) < _MIN_ROWS:
            return None
        targets = [np.nan_to_num(earlier(self._targets, lag)[rows]) for lag in self._lags]
        values = np.column_stack([effect[rows], *targets])
        values -= state[rows] @ np.linalg.lstsq(state[rows], values, rcond=None)[0]
        sizes = np.linalg.norm(values, axis=0)
        fits = (values[:, 0] @ values[:, 1:] / np.maximum(sizes[0] * sizes[1:], 1e-12)).reshape(
            len(self._lags), -1
        )
        # A swinging joint moves against its own earlier or later target, so take the best of them.
        lag, best = np.unravel_index(np.abs(fits).argmax(), fits.shape)
        own, noise = (1 - max(fit, 0) ** 2 for fit in (fits[:, at].max(), abs(fits[lag, best])))
        if own > _OVER_NOISE**2 * max(noise, _LEAST_NOISE):
            is_own = 1 - fits[:, at].min() ** 2 < _OVER_NOISE**2 * noise and fits[:, at].min() < 0
            return (at, -1) if is_own else (int(best), int(np.sign(fits[lag, best])))
        return None

    def _usable(self, joint: _Joint, effect: np.ndarray) -> np.ndarray:
        """Returns the rows that have a joint's columns, and no torque at its limit."""
        targets = [earlier(joint.target, lag) for lag in self._lags]
        is_usable = np.isfinite(np.sum([joint.position, joint.velocity, effect, *targets], axis=0))
        size = np.nan_to_num(np.abs(joint.torque))
        if size.any():
            is_usable &= size < 0.9 * np.quantile(size[size > 0], 0.995)
        return self._rows[is_usable[self._rows]]

    def gains(self) -> Iterator[Finding]:
        with_torque = [joint for joint in self._joints if np.isfinite(joint.torque).any()]
        if not with_torque:
            yield not_examined(
                "The gains were not examined: the log has no torques. Without them, a wrong order "
                "or sign shows only in joints that follow their targets closely. Log each motor's "
                "torque, as in a column knee_torque."
            )
            return
        fitted = [found for joint in with_torque if (found := self._fit(joint))]
        known = {each.joint.name for each in fitted}
        if unknown := [joint.name for joint in self._joints if joint.name not in known]:
            yield not_examined(
                f"The gains of {listed(unknown)} were not examined: the log has no torque that "
                "follows a PD law of the target well enough."
            )
        if not self._has_velocities:
            yield not_examined("The gain kd was not examined: the log has no velocities.")
        if not (wrong := [each for each in fitted if each.differ]):
            return
        sizes = np.array([self._differences(each) for each in wrong])
        worst, which = wrong[sizes.max(axis=1).argmax()], np.array(["kp", "kd"])[sizes.any(axis=0)]
        names, is_kp = [each.joint.name for each in wrong], "kp" in which
        kp, kd = (
            " to ".join(dict.fromkeys(f"{x:.3g}" for x in ends))
            for ends in (worst.joint.kp, worst.joint.kd)
        )
        own_kd = f" and kd {worst.kd:z.2g}" if self._has_velocities else ""
        others = [name for name in names if name != worst.joint.name]
        also = f" The gains also differ for {listed(others)}." if others else ""
        yield mismatch(
            "gain/kp" if is_kp else "gain/kd",
            min(0.2 + (0.6 if is_kp else 0.3) * sizes.max(), 0.85),
            f"Training gives {worst.joint.name} kp {kp} and kd {kd}, and the log's torques follow "
            f"kp {worst.kp:.3g}{own_kd}.{also} Send training's {' and '.join(which)} to the "
            "motors, and check that the torques are logged at the joint, in N m.",
            shown=[self._against_law(worst)],
            training=np.mean(worst.joint.kp if is_kp else worst.joint.kd),
            deployment=worst.kp if is_kp else worst.kd,
            names=names,
        )

    def _differences(self, gains: _Gains) -> tuple[float, float]:
        """Returns the logarithm of each gain's ratio to training's, or 0 if that is near 1."""
        joint, slack = gains.joint, _SKEW * gains.kp
        # A position that is read a little late looks like a damping. A late velocity looks like
        # another stiffness, unless the rows are close enough to show the acceleration.
        kd = max(gains.kd, 0) + slack
        kd_ratio = kd / np.clip(kd, joint.kd[0], joint.kd[1] + 2 * slack)
        blur = _SKEW * joint.kd[1] / joint.inertia * (self._dt > 1.2 * _SKEW)
        of_kp, of_kd = np.abs(np.log([gains.kp / np.clip(gains.kp, *joint.kp), kd_ratio]))
        return (
            of_kp * (of_kp > np.log(max(_SAME_GAIN, 1.1 + blur))),
            of_kd * (of_kd > np.log(_SAME_GAIN) and self._has_velocities),
        )

    def _fit(self, joint: _Joint) -> _Gains | None:
        """Returns the gains that give a joint's torques best, or None if none give them."""
        rows = self._usable(joint, joint.torque)
        if len(rows) < _MIN_ROWS or not (spread := joint.torque[rows].std()):
            return None
        torque = joint.torque[rows] - joint.torque[rows].mean()
        acceleration = np.nan_to_num(np.gradient(joint.velocity, self._dt))
        best, trained = (np.inf, 0.0, 0.0), np.inf
        kps = np.linspace(*joint.kp, 5)
        for lag, skew in itertools.product(self._lags, np.linspace(-_SKEW, _SKEW, 5)):
            error = earlier(joint.target, lag) - joint.position - skew * joint.velocity
            inputs = np.transpose([error, -joint.velocity - skew * acceleration])[rows]
            inputs -= inputs.mean(axis=0)
            gains = np.linalg.lstsq(inputs, torque, rcond=None)[0]
            # Of laws that fit alike, that with no skew is taken.
            miss = (torque - inputs @ gains).std() * (1 + 0.1 * abs(skew) / _SKEW)
            best = min(best, (miss, *gains))
            left = torque[:, None] - inputs[:, :1] * kps
            kds = inputs[:, 1] @ left / max(inputs[:, 1] @ inputs[:, 1], 1e-12)
            kds = kds.clip(*joint.kd) if self._has_velocities else kds
            trained = min(trained, (left - inputs[:, 1:] * kds).std(axis=0).min())
        noise, kp, kd = best
        if noise > _MAX_UNEXPLAINED * spread or kp <= 0:
            return None
        found = _Gains(joint, kp, kd, trained > _OVER_NOISE * max(noise, _LEAST_NOISE * spread))
        return found._replace(differ=found.differ and any(self._differences(found)))
