"""Compares the control rate, and the deployment's model with the range that training drew."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio.analysis import skeleton
from batchstudio.analysis.checks.registry import FAULT, NOTE, WARNING, Finding, not_examined
from batchstudio.analysis.deployment import links
from batchstudio.analysis.deployment.pair import Pair, mismatch
from batchstudio.analysis.meaning import actions
from batchstudio.analysis.measures import drives, reading
from batchstudio.analysis.wording import listed, span
from batchstudio.history.base_history import BaseHistory
from batchstudio.history.model.model_arrays import Fields
from batchstudio.history.model.models import nominal_field
from batchstudio.history.schema import labels

_MAX_ENVS = 256
_SAME_RATE, _WRONG_RATE, _COARSER = 1.03, 1.2, 2.4
_SAME_ANGLE = 0.05


def findings(pair: Pair) -> Iterator[Finding]:
    """Yields a finding for each quantity in which the deployment is outside what training had."""
    if pair.deployment.store.origin.logged:
        yield not_examined("Masses, friction and limits were not examined: a log has no model.")
        return
    yield from _rates(pair)
    yield from _missing_joints(pair)
    if pair.joints:
        yield from _Comparison(pair).findings()


def rate_finding(trained: float, own: float, advice: str) -> Iterator[Finding]:
    """Compares two control periods, which are in seconds."""
    if (ratio := max(own / trained, trained / own)) > _SAME_RATE:
        yield mismatch(
            "rate",
            min(0.3 + 0.7 * np.log2(ratio), 0.9),
            f"Training calls the policy at {1 / trained:.3g} Hz (every {1000 * trained:.3g} ms), "
            f"and the deployment at {1 / own:.3g} Hz (every {1000 * own:.3g} ms). {advice}",
            FAULT if ratio > _WRONG_RATE else WARNING,
            training=trained,
            deployment=own,
        )


def _rates(pair: Pair) -> Iterator[Finding]:
    period, own_period = pair.training.dt, pair.deployment.dt
    step, own_step = pair.trained_model.opt.timestep, pair.own_model.opt.timestep
    if len(pair.deployment.steps) < 2:
        yield not_examined("The control rate was not examined: the policy was called only once.")
        return
    advice = (
        f"The script's timestep is {1000 * own_step:.3g} ms and training's is {1000 * step:.3g} ms."
        " Make the timestep times the physics steps between two calls equal training's period."
    )
    yield from (wrong := list(rate_finding(period, own_period, advice)))
    if own_step > _COARSER * step and not wrong:
        yield mismatch(
            "model/timestep",
            _impact(own_step / step / 4, 0.5),
            f"Training's physics timestep is {1000 * step:.3g} ms, and the deployment's is "
            f"{1000 * own_step:.3g} ms. So coarse a step changes contacts and PD laws. Use a "
            "smaller one, with more steps between two calls of the policy.",
            training=step,
            deployment=own_step,
        )


def _missing_joints(pair: Pair) -> Iterator[Finding]:
    model, own = pair.trained_model, pair.own_model
    driven = np.intersect1d(skeleton.joint_of_actuator(model), skeleton.scalar_joints(model))
    names = [labels.name_of(model, "joint", j) for j in driven.tolist() if j not in pair.joints]
    spare = set(skeleton.scalar_joints(own).tolist()) - set(pair.joints.values())
    if not pair.joints:
        yield not_examined("The models were not compared: no joint has the same name in both.")
    elif names and len(spare) >= len(names):
        yield not_examined(
            f"{listed(names)} could not be found by name in the deployment's model, and so were "
            "not compared."
        )
    elif names:
        yield mismatch(
            "model/joints",
            0.5 + 0.5 * len(names) / len(driven),
            f"Training drives {len(driven)} joints, and the deployment's model has "
            f"{len(driven) - len(names)} of them. It lacks {listed(names)}. Load the model of the "
            "robot that was trained.",
            training=len(driven),
            deployment=len(driven) - len(names),
        )


def _impact(size: float, most: float) -> float:
    """Returns an impact that grows with a relative difference, and is half of `most` at 1."""
    return most * size / (1 + size) if np.isfinite(size) else most


class _Values(NamedTuple):
    """A quantity of several objects: `[draws, n]` in training, the nominal first, and `[n]`."""

    names: Sequence[str]
    drawn: np.ndarray
    own: np.ndarray

    def nearest(self) -> np.ndarray:
        """Returns the values nearest to `own` that training may have drawn."""
        low, high = self.drawn.min(axis=0), self.drawn.max(axis=0)
        counts = np.array([len(np.unique(each)) for each in self.drawn.T])
        with np.errstate(invalid="ignore"):
            # Of n uniform draws, the last is within 3/n of the range's end in 95% of samples.
            unseen = np.nan_to_num(3 * (high - low) / np.maximum(counts, 3), posinf=0)
            least = np.where(low > 0, np.maximum(low - unseen, low / 2), low - unseen)
        return np.clip(self.own, least, high + unseen)

    def excess(self) -> np.ndarray:
        """Returns how far each of `own` is outside that range, with its sign."""
        with np.errstate(invalid="ignore"):
            return np.nan_to_num(self.own - self.nearest())

    def sizes(self, share: float, floor: np.ndarray | float = 0.0) -> np.ndarray:
        """Returns each relative difference, or 0 if it is within a share or a floor."""
        excess = self.excess()
        smaller = np.minimum(np.abs(self.own), np.abs(self.nearest()))
        matters = np.abs(excess) > np.maximum(share * smaller, floor)
        with np.errstate(all="ignore"):
            return np.where(matters, np.abs(excess) / np.maximum(smaller, np.abs(excess) / 20), 0)

    def finding(
        self, topic: str, what: str, unit: str, sizes: np.ndarray, most: float, advice: str
    ) -> Iterator[Finding]:
        """Yields one finding for all objects with a size, which gives the values of the worst."""
        if not (order := [int(at) for at in np.argsort(-sizes, kind="stable") if sizes[at] > 0]):
            return
        worst, *others = order
        low, high, own = self.drawn[:, worst].min(), self.drawn[:, worst].max(), self.own[worst]
        trained, given = (
            "unlimited" if text == "inf" else f"{text} {unit}".strip()
            for text in (span(low, high), f"{own:z.3g}")
        )
        also = f" It also differs for {listed(self.names[at] for at in others)}." if others else ""
        yield mismatch(
            f"model/{topic}",
            _impact(sizes[worst], most),
            f"The {what} of {self.names[worst]} is {trained} in training, and {given} in the "
            f"deployment.{also} {advice}",
            training=[low, high],
            deployment=own,
            names=[self.names[at] for at in order],
        )


class _Draws:
    """The models of training's envs, at the start and the end of its clips."""

    def __init__(self, pair: Pair) -> None:
        self._model = pair.trained_model
        self._samples: list[Fields] = [{}]
        for clip in pair.clips_of_its_model:
            store, models = clip.store, clip.store.origin.models
            steps = [store.steps[0], store.steps[-1]][: 1 + bool(models.changes)]
            self._samples += [models.fields_of(store.env_ids[:_MAX_ENVS], s) for s in steps]

    def __call__(self, name: str) -> np.ndarray:
        """Returns a field as `[draws, ...]`. All fields have the same draws, the nominal first."""
        nominal = nominal_field(self._model, name).astype(float)
        counts = [len(next(iter(each.values()), [0])) for each in self._samples]
        if not any(name in each for each in self._samples):
            return np.broadcast_to(nominal, (sum(counts), *nominal.shape))
        pairs = zip(self._samples, counts, strict=True)
        return np.concatenate(
            [np.broadcast_to(each.get(name, nominal), (n, *nominal.shape)) for each, n in pairs]
        )


class _Robot(NamedTuple):
    """A model's shared joints, and its fields. The deployment has one draw."""

    model: mujoco.MjModel
    joints: list[int]
    draws: _Draws | None = None

    def field(self, name: str) -> np.ndarray:
        return self.draws(name) if self.draws else nominal_field(self.model, name)[None]

    @property
    def acts_on(self) -> np.ndarray:
        """`[actuators, joints]`, whether an actuator drives a joint."""
        return skeleton.joint_of_actuator(self.model)[:, None] == self.joints

    def armature(self) -> np.ndarray:
        found = self.field("dof_armature")[:, self.model.jnt_dofadr[self.joints]]
        # Newer MuJoCo also has it as an actuator's attribute.
        if hasattr(self.model, "actuator_armature"):
            found = found + self.field("actuator_armature") * self._gears() ** 2 @ self.acts_on
        return found

    def friction_loss(self) -> np.ndarray:
        is_on = not skeleton.is_disabled(self.model, "FRICTIONLOSS", "CONSTRAINT")
        return self.field("dof_frictionloss")[:, self.model.jnt_dofadr[self.joints]] * is_on

    def gravity(self) -> np.ndarray:
        return self.field("opt.gravity") * (not skeleton.is_disabled(self.model, "GRAVITY"))

    def ranges(self) -> np.ndarray:
        """Returns `[draws, joints, 2]`, which is infinite where a joint has no stops."""
        is_on = self.model.jnt_limited * (not skeleton.is_disabled(self.model, "LIMIT"))
        return np.where(is_on[:, None], self.field("jnt_range"), [-np.inf, np.inf])[:, self.joints]

    def force_limits(self) -> np.ndarray:
        """Returns `[draws, joints]`, the most that a joint can get, or 0 if it is not driven."""
        model = self.model

        def most(name: str, applies: np.ndarray) -> np.ndarray:
            return np.where(applies, np.abs(self.field(name)).max(axis=2), np.inf)

        inputs = getattr(model, "actuator_ctrladr", np.arange(model.nu))
        clamps = model.actuator_ctrllimited * (not skeleton.is_disabled(model, "CLAMPCTRL"))
        is_motor = ~(model.actuator_biastype | model.actuator_gaintype).astype(bool)
        with np.errstate(invalid="ignore"):
            gain = np.abs(self.field("actuator_gainprm")[..., 0])
            of_ctrl = np.where(
                is_motor, gain * most("actuator_ctrlrange", clamps)[:, inputs], np.inf
            )
            of_force = most("actuator_forcerange", model.actuator_forcelimited)
            each = np.abs(self._gears()) * np.fmin(of_ctrl, of_force)
        total = np.where(self.acts_on, each[..., None], 0).sum(axis=1)
        return np.fmin(total, most("jnt_actfrcrange", model.jnt_actfrclimited)[:, self.joints])

    def _gears(self) -> np.ndarray:
        outputs = getattr(self.model, "actuator_outadr", np.arange(self.model.nu))
        return self.field("actuator_gear")[:, outputs, 0]


class _Torques(NamedTuple):
    """What some rows show of each shared joint's torque. It is NaN where they show nothing.

    Attributes:
        usual: The root of its mean square.
        peak: The most that was asked for, before the model's limits.
        clip: The size at which a script's PD law was seen to be cut off.
        is_script: Whether it is a motor's, so that a script may limit it.
    """

    usual: np.ndarray
    peak: np.ndarray
    clip: np.ndarray
    is_script: np.ndarray

    @classmethod
    def of(cls, history: BaseHistory, side: _Robot) -> "_Torques":
        usual, peak, clip = np.full((3, len(side.joints)), np.nan)
        found = drives.drives_of(history)
        for at, joint in enumerate(side.joints):
            if found and (own := found.joints == joint).any() and found.is_sound.any():
                sizes = np.abs(np.nan_to_num(found.force[..., own].sum(2)))[found.is_sound[..., 0]]
                usual[at], peak[at] = np.sqrt(np.square(sizes).mean()), sizes.max()
                # A joint at rest repeats its torque too, but it does not move meanwhile.
                places = found.position[found.is_sound[..., 0]][sizes == peak[at]][:, own.argmax()]
                if peak[at] > 0 and len(places) > 1 and np.ptp(places) > 1e-3:
                    clip[at] = peak[at]
        is_script = side.acts_on[side.model.actuator_biastype != 0].sum(axis=0) == 0
        return cls(usual, peak, np.where(is_script, clip, np.nan), is_script)


class _Comparison:
    """Compares one quantity of the two models after another."""

    def __init__(self, pair: Pair) -> None:
        self._pair, self._both = pair, links.overlaid(pair)
        self._trained = _Robot(pair.trained_model, list(pair.joints), _Draws(pair))
        self._own = _Robot(pair.own_model, list(pair.joints.values()))
        self._names = [labels.name_of(pair.own_model, "joint", j) for j in self._own.joints]
        self._torques = _Torques.of(pair.training, self._trained)

    def findings(self) -> Iterator[Finding]:
        yield from self._conventions()
        yield from self._masses()
        yield from self._joints()
        yield from self._ranges()
        yield from self._force_limits()
        yield from self._friction()
        gravity, own = self._trained.gravity(), self._own.gravity()[0]
        values = _Values([f"gravity along {axis}" for axis in "xyz"], gravity, own)
        sizes = np.abs(values.excess()) / 9.81
        advice = "Give the script's model training's gravity."
        yield from values.finding(
            "gravity", "pull", "m/s²", 3 * sizes * (sizes > 0.03), 0.9, advice
        )

    def _conventions(self) -> Iterator[Finding]:
        both, model = self._both, self._trained.model
        if not both.fits:
            yield not_examined(
                "The joints' axes and zeros and the centres of mass were not examined: the two "
                "models have their joints in different places, so they may be of different robots."
            )
            return
        # A task may draw `qpos0` to stand for an encoder's error.
        rests = self._trained.field("qpos0")[:, model.jnt_qposadr[self._trained.joints]]
        zeros = _Values(self._names, rests - rests[0], both.zeros)
        is_open = ~self._is_made_up_for()
        if (is_reversed := (both.signs < 0) & is_open).any():
            names = np.array(self._names)[is_reversed].tolist()
            axis = both.trained.axes[is_reversed.argmax()].round(2) + 0.0
            yield mismatch(
                "model/axis",
                0.9,
                f"The deployment's model turns {listed(names)} the other way: seen from the base, "
                f"the axis of {names[0]} is {axis.tolist()} in training, and "
                f"{(0.0 - axis).tolist()} in the deployment. Reverse the axis in the model, or the "
                "sign of the joint's position, velocity and target in the script.",
                FAULT,
                training=axis,
                deployment=0.0 - axis,
                names=names,
            )
        shifts = np.abs(zeros.excess()) * is_open
        advice = "The same pose reads differently. Check the joint's ref and its body's rotation."
        sizes = 5 * shifts * (shifts > _SAME_ANGLE)
        yield from zeros.finding("zero", "zero", "rad", sizes, 1, advice)

    def _is_made_up_for(self) -> np.ndarray:
        """Returns whether the script's targets allow for each joint's other sign or zero."""
        pair, both = self._pair, self._both
        trained, own = (
            {a.joint: a for a in actions.of(h)} for h in (pair.training, pair.deployment)
        )
        found = np.zeros(len(pair.joints), bool)
        for at, (joint, own_joint) in enumerate(pair.joints.items()):
            if (a := trained.get(joint)) and (b := own.get(own_joint)):
                miss = b.offset - both.signs[at] * a.offset - both.zeros[at]
                found[at] = both.signs[at] * a.scale * b.scale > 0 and abs(miss) < _SAME_ANGLE
        return found

    def _masses(self) -> Iterator[Finding]:
        trained, own, size = self._both.trained, self._both.own, self._both.size
        mass, own_mass = self._trained.field("body_mass"), own.model.body_mass
        is_shared = trained.members.any(axis=1) & own.members.any(axis=1)
        drawn, given = mass @ trained.members.T * is_shared, own.members @ own_mass * is_shared
        names, total = [own.name(link) for link in range(len(given))], drawn[0].sum()
        each = _Values(names, drawn, given)
        whole = _Values(["the robot"], drawn.sum(axis=1, keepdims=True), given.sum(keepdims=True))
        # A light link that is twice as heavy matters less than a robot that is.
        sizes = each.sizes(0.1, 0.005 * total) * np.sqrt(drawn[0] / total + 0.01)
        advice = "Use training's masses, or draw them over a wider range in training."
        is_whole = whole.sizes(0.05).any()
        if is_whole and np.count_nonzero(sizes) != 1:
            if 0 < np.count_nonzero(sizes) < len(names):
                advice = f"The difference is in {listed(np.compress(sizes > 0, names))}. {advice}"
            yield from whole.finding("mass", "mass", "kg", 2 * whole.sizes(0.05), 0.8, advice)
        else:
            yield from each.finding("mass", "mass", "kg", 2 * sizes, 0.8, advice)
        if is_whole or sizes.any() or not self._both.fits:
            return
        centres = trained.centres(mass, self._trained.field("body_ipos"))
        values = _Values(
            [f"{name} along the base's {axis}" for name in names for axis in "xyz"],
            1000 * np.nan_to_num(centres - centres[0]).reshape(len(centres), -1),
            1000 * np.nan_to_num(own.nominal_centres - centres[0]).ravel(),
        )
        shifts = np.abs(values.excess()) / (1000 * size) * np.repeat(drawn[0] > 0.05 * total, 3)
        sizes = 10 * shifts * (shifts > 0.02)
        what = "offset from training's nominal centre of mass"
        advice = "Use training's inertial frames, or draw them over a wider range in training."
        yield from values.finding("centre_of_mass", what, "mm", sizes, 0.7, advice)

    def _joints(self) -> Iterator[Finding]:
        trained, own = self._trained, self._own
        inertia = trained.model.dof_M0[trained.model.jnt_dofadr[trained.joints]]
        values = _Values(self._names, trained.armature(), own.armature()[0])
        sizes = np.abs(values.excess()) / inertia * (values.sizes(0.2, 0.02 * inertia) > 0)
        advice = "Trainers often set it in code, so a model file lacks it. Use training's values."
        yield from values.finding("armature", "armature", "kg m²", 2 * sizes, 0.6, advice)
        usual = np.fmax(self._torques.usual, 0.01)
        usual[np.isnan(self._torques.usual)] = 1
        values = _Values(self._names, trained.friction_loss(), own.friction_loss()[0])
        sizes = np.abs(values.excess()) / usual * (values.sizes(0.25, 0.02 * usual) > 0)
        advice = "Use training's frictionloss, or draw it over a wider range in training."
        yield from values.finding("frictionloss", "friction loss", "N m", 2 * sizes, 0.6, advice)

    def _ranges(self) -> Iterator[Finding]:
        """A difference counts if either side's rows reach it, or if it is large."""
        both, drawn = self._both, self._trained.ranges()
        own = np.sort((self._own.ranges()[0] - both.zeros[:, None]) * both.signs[:, None])
        excess = _Values((), drawn.reshape(len(drawn), -1), own.ravel()).excess().reshape(-1, 2)
        excess[np.abs(excess) < _SAME_ANGLE] = 0
        if not excess.any():
            return
        seen = [
            reading.typical(history, "qpos")[..., side.model.jnt_qposadr[side.joints]]
            for history, side in [
                (self._pair.training, self._trained),
                (self._pair.deployment, self._own),
            ]
        ]
        seen[1] = (seen[1] - both.zeros) * both.signs
        low, high = np.maximum(own, drawn[0])[:, 0], np.minimum(own, drawn[0])[:, 1]
        is_past = [np.stack([q < low, q > high], axis=3).mean(axis=(0, 1)) for q in seen]
        reached = (np.maximum(*is_past) * (excess != 0)).sum(axis=1)
        width = np.minimum(np.ptp(drawn[0], axis=1), 2 * np.pi)
        change = np.minimum(np.abs(excess), width[:, None]).sum(axis=1) / width
        sizes = change + 10 * reached
        worst, names = int(sizes.argmax()), np.array(self._names)[change > 0].tolist()
        ends = drawn[0, worst], own[worst]
        trained, given = (f"{a:.3g} to {b:.3g}" if b < np.inf else "unlimited" for a, b in ends)
        others = [name for name in names if name != self._names[worst]]
        also = f" It also differs for {listed(others)}." if others else ""
        matters = reached.max() > 0.01 or change.max() > 0.25
        advice = "Use training's ranges." if matters else "The rows hardly get there."
        yield mismatch(
            "model/range",
            _impact(sizes[worst], 0.7),
            f"The range of {self._names[worst]} is {trained} in training, and {given} in the "
            f"deployment.{also} {advice}",
            WARNING if matters else NOTE,
            training=ends[0],
            deployment=ends[1],
            names=names,
        )

    def _force_limits(self) -> Iterator[Finding]:
        torques, own_torques = self._torques, _Torques.of(self._pair.deployment, self._own)
        # Where the action is the torque, a limit in the script is a clip of the action.
        laws = {each.joint: each.control for each in actions.of(self._pair.training)}
        is_pd = np.array([laws.get(joint) == actions.POSITION for joint in self._trained.joints])
        drawn = np.fmin(self._trained.force_limits(), np.where(is_pd, torques.clip, np.nan))
        limits = self._own.force_limits()[0]
        own = np.fmin(limits, np.where(is_pd, own_torques.clip, np.nan))
        values = _Values(self._names, drawn, own)
        most, is_driven = drawn.max(axis=0), (drawn[0] > 0) & (limits > 0)
        with np.errstate(all="ignore"):
            is_lower = is_driven & (own < drawn.min(axis=0)) & (values.sizes(0.1) != 0)
            is_higher = is_driven & (own > most) & (values.sizes(0.1) != 0)
            # If a side's model sets no limit, its script may have one that the rows do not reach.
            is_lower &= np.isfinite(most) | (torques.peak > 1.1 * own)
            is_reached = own_torques.peak > 1.05 * most
            is_unsure = is_higher & ~is_reached & (own_torques.is_script | np.isinf(own))
            lost = np.fmax(torques.peak / own - 1, 0.1)
            gained = np.fmax(np.minimum(own_torques.peak, own) / most - 1, 0.1) / 2
        sizes = np.where(is_lower, lost, np.where(is_higher & ~is_unsure, gained, 0))
        advice = "Use training's limits, in the model or as a clip of the script's torques."
        yield from values.finding("force_limit", "force limit", "N m", sizes, 0.8, advice)
        if is_unsure.any() and not sizes.any():
            first = int(is_unsure.argmax())
            yield not_examined(
                f"The force limits of {listed(np.array(self._names)[is_unsure])} were not "
                f"examined. The deployment's model allows more than training's {most[first]:.3g} "
                "N m, but its torques stayed below that, so a clip in the script would not show."
            )

    def _friction(self) -> Iterator[Finding]:
        both, fields = self._both, ("geom_friction", "pair_friction")
        drawn, own = ([side.field(name) for name in fields] for side in (self._trained, self._own))
        feet = both.feet()
        rows = [
            (
                both.own.name(link),
                sole.friction(both.trained.model, *drawn),
                own_sole.friction(both.own.model, *own)[0],
            )
            for link, sole in feet.items()
            if (own_sole := both.own.sole(link))
        ]
        if not rows:
            if feet:
                yield not_examined(
                    "Friction was not examined: the deployment's feet have no ground."
                )
            return
        names, trained, given = zip(*rows, strict=True)
        values = _Values(names, np.transpose(trained), np.array(given))
        sizes = values.sizes(0.15) * np.where(values.excess() < 0, 1, 0.2)
        advice = (
            "A contact takes the friction of its explicit pair, or else of the geom with the higher"
            " priority, or else the larger of the two. With a condim of 1 it has none."
        )
        what = "sliding friction on the ground"
        yield from values.finding("friction", what, "", sizes, 0.8, advice)
