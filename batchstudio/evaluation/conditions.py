"""The conditions under which a policy is tried: what each changes, and how far.

A condition's values go from the mildest to the hardest.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import mujoco
import numpy as np

from batchstudio import errors
from batchstudio.analysis import randomised, skeleton
from batchstudio.analysis.measures.effort import Effort
from batchstudio.evaluation.driver import Driver, FieldEdit, Trial
from batchstudio.evaluation.terms import InputTerm
from batchstudio.history.model import anatomy
from batchstudio.history.model.model_arrays import Fields, get_field
from batchstudio.history.schema import labels
from batchstudio.history.setup import Settings, longest_lags

_GAINS = "actuator_gainprm", "actuator_biasprm"
_FIELDS = {
    "friction": ("geom_friction", "pair_friction"),
    "mass": ("body_mass", "body_subtreemass"),
    "gain": _GAINS,
    "high_gain": _GAINS,
    "delay": (),
    "noise": (),
    "push": (),
}
_SYNTAX = re.compile(r"([A-Za-z_][\w.]*)(?:\[([^]]*)\])?(?:([*+]?=)([^:=]+):([^:=]+))?")
_EXAMPLES = "friction, delay=0:0.1 or 'dof_damping[knee]*=1:10'"

_VALUES = 7
_LEAST_FRICTION = 0.02
# These are shares of the robot's mass, factors, shares of each number's own spread, and m/s.
_MASSES, _GAINS_DOWN, _GAINS_UP = (0.1, 4.0), (0.75, 0.05), (1.4, 10.0)
_NOISES, _PUSHES = (0.05, 5.0), (0.15, 10.0)
_LONGEST_DELAY, _MIN_LAG, _MAX_LAG, _MAX_ASKED_LAG = 0.4, 8, 64, 512
# The push comes after this share of a trial, when the robot has got going.
_PUSH_AT = 0.3
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))

Span = tuple[float, float]


class Wish(NamedTuple):
    """A condition as the user has asked for it.

    Attributes:
        name: That of a built-in condition, or of a field of the model.
        inside: What the user has put in brackets after a field.
        operation: `=`, `*=` or `+=`.
        span: The mildest and the hardest value, if the user has given them.
        is_default: Whether it is left out in silence where it does not apply.
    """

    name: str
    inside: str = ""
    operation: str = "="
    span: Span | None = None
    is_default: bool = False

    @property
    def key(self) -> str:
        return f"{self.name}[{self.inside}]" if self.inside else self.name


@dataclasses.dataclass(frozen=True)
class OperatingCondition:
    """One way to make a task harder.

    Attributes:
        key: Its key in the report.
        label: The quantity, in words.
        unit: The unit of its values, or "".
        impose: Gives some envs of a trial a value.
        values: Those that are tried first.
        own: The value that changes nothing, unless the user has chosen the mildest.
        trained: The least and the greatest value in training, if they are known.
        resolution: Its values are multiples of this, unless it is 0.
    """

    key: str
    label: str
    unit: str
    impose: Callable[[Trial, np.ndarray, float], None]
    values: np.ndarray
    own: float | None
    trained: Span | None
    resolution: float = 0.0

    def rounded(self, values: Iterable[float]) -> list[float]:
        """Returns values that can be imposed and read easily, without repeats."""
        if step := self.resolution:
            return list(dict.fromkeys(round(round(each / step) * step, 9) for each in values))
        return list(dict.fromkeys(float(f"{each:.3g}") for each in values))


def parse(given: str | Iterable[str] | None) -> list[Wish]:
    """Reads the user's conditions. None stands for all that apply, and `none` for none."""
    if given is None:
        return [Wish(name, is_default=True) for name in _FIELDS]
    text = given if isinstance(given, str) else ",".join(map(str, given))
    words = re.findall(
        r"(?:\[[^]]*\]|[^,\s])+", re.sub(r"\s*([,=:*+\[\]])\s*", r"\1", text.strip())
    )
    wishes = [wish for word in words if word != "none" for wish in _parsed(word)]
    last = {wish.key: wish for wish in wishes}
    for wish in wishes:
        if wish.span is not None and last[wish.key].span is not None and wish != last[wish.key]:
            raise errors.Error(f"The condition {wish.key} is given twice. Try one at a time.")
    return list(last.values())


def _parsed(word: str) -> list[Wish]:
    if word == "all":
        return parse(None)
    if not (match := _SYNTAX.fullmatch(word)):
        raise errors.Error(f"Cannot read the condition {word!r}. Write it like {_EXAMPLES}.")
    name, inside, operation, *ends = match.groups()
    is_built_in = name in _FIELDS
    if not is_built_in and not operation:
        raise errors.Error(
            f"{errors.unknown('condition', name, _FIELDS)} A field of the model needs its mildest "
            f"and its hardest value, as in '{name}*=1:10'."
        )
    if is_built_in and (inside or operation not in (None, "=")):
        raise errors.Error(f"The condition {name} takes only a range, as in {name}=A:B.")
    if not operation:
        return [Wish(name)]
    try:
        mild, hard = np.asarray_chkfinite(ends, float).tolist()
    except ValueError:
        raise errors.Error(f"The ends of {word!r} must be two finite numbers.") from None
    if mild == hard or (is_built_in and name != "mass" and min(mild, hard) < 0):
        raise errors.Error(f"The ends of {word!r} must differ, and not be below 0.")
    return [Wish(name, inside or "", operation, (mild, hard))]


def fields_of(wishes: Sequence[Wish], driver: Driver) -> list[str]:
    """Returns the fields that the conditions may edit. Raises `Error` if one of them cannot be."""
    found = []
    for wish in wishes:
        if wish.name not in _FIELDS:
            _mask_of(wish, driver.model)
            if not driver.can_vary(wish.name):
                raise errors.Error(
                    f"This task cannot give each env its own {wish.name}. Set it in the task's "
                    "config instead, and evaluate once for each value."
                )
        if wish.span is not None and wish.name in ("mass", "body_mass", "body_inertia"):
            _check_positive(wish, driver.model)
        found += _FIELDS.get(wish.name, [wish.name])
    names = dict.fromkeys(found)
    return [n for n in names if driver.can_vary(n) and np.size(get_field(driver.model, n))]


def _check_positive(wish: Wish, model: mujoco.MjModel) -> None:
    """Raises `Error` if a value would leave a body with no mass or inertia."""
    if wish.name == "mass":
        own, operation = model.body_mass[[anatomy.torso(model)]], "+="
    else:
        own, operation = get_field(model, wish.name)[_mask_of(wish, model)], wish.operation
    least = min(wish.span or ())
    if least <= (-own[own > 0].min(initial=np.inf) if operation == "+=" else 0):
        raise errors.Error(
            f"At {least:g}, the condition {wish.key} leaves a body with no mass or inertia. Give "
            "a narrower range."
        )


def max_lag(wishes: Sequence[Wish], dt: float) -> int:
    """Returns the longest delay that is tried, in steps."""
    for wish in (each for each in wishes if each.name == "delay"):
        if wish.span is None:
            return int(np.clip(round(_LONGEST_DELAY / dt), _MIN_LAG, _MAX_LAG))
        if (lag := round(max(wish.span) / dt)) > _MAX_ASKED_LAG:
            raise errors.Error(
                f"The delay is in seconds, and can be up to {_MAX_ASKED_LAG * dt:g} s in this task."
            )
        if not lag:
            raise errors.Error(f"A delay is in whole steps, so its range must reach {dt:g} s.")
        return lag
    return 0


@dataclasses.dataclass(frozen=True)
class Circumstances:
    """What is known of a task once it has run under its own conditions for `steps`."""

    driver: Driver
    steps: int
    fields: Sequence[str]
    settings: Settings
    effort: Effort
    terms: Sequence[InputTerm]

    def conditions(self, wishes: Sequence[Wish]) -> Iterator[OperatingCondition | str]:
        """Yields each condition. If one that the user has named does not apply, it yields why."""
        makers = {
            "friction": self._friction,
            "mass": self._mass,
            "gain": functools.partial(self._gain, "gain", _GAINS_DOWN),
            "high_gain": functools.partial(self._gain, "high_gain", _GAINS_UP),
            "delay": functools.partial(self._delay, max_lag(wishes, self.driver.dt)),
            "noise": self._noise,
            "push": self._push,
        }
        for wish in wishes:
            made = makers.get(wish.name, functools.partial(self._of_field, wish))()
            if isinstance(made, str):
                if not wish.is_default:
                    yield f"The condition {wish.key} was left out, because {made}."
            elif wish.span is None:
                yield made
            else:
                yield dataclasses.replace(made, values=np.linspace(*wish.span, _VALUES), own=None)

    def _friction(self) -> OperatingCondition | str:
        own = self.effort.friction
        if not own > 1.5 * _LEAST_FRICTION or "geom_friction" not in self.fields:
            return "no contact has a friction that can be lowered"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            for name, count in (("geom_friction", 1), ("pair_friction", 2)):
                self._edit(trial, envs, name, np.s_[:, :count], "=", value)

        drawn = [self._drawn(name)[..., 0] for name in _FIELDS["friction"]]
        varied = np.concatenate([each[:, randomised.varies(each)].ravel() for each in drawn])
        values = np.geomspace(own, _LEAST_FRICTION, _VALUES + 1)[1:]
        trained = _span(varied if len(varied) else own)
        return OperatingCondition("friction", "friction", "", impose, values, own, trained)

    def _mass(self) -> OperatingCondition | str:
        model = self.driver.model
        base = anatomy.torso(model)
        kinds = model.jnt_type[model.jnt_bodyid == base]
        if not np.isin(kinds, (skeleton.FREE, skeleton.SLIDE)).any() or self._is_carried(base):
            return "the robot has no base that moves"
        if "body_mass" not in self.fields:
            return "the task's model cannot be changed"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            self._edit(trial, envs, "body_mass", base, "+=", value)
            self._edit(
                trial, envs, "body_subtreemass", skeleton.lineage(model)[:, base], "+=", value
            )

        values = model.body_subtreemass[base] * np.geomspace(*_MASSES, _VALUES)
        trained = _span((self._drawn("body_mass")[:, base] - model.body_mass[base]).round(4))
        return OperatingCondition("mass", "added mass", "kg", impose, values, 0.0, trained)

    def _gain(self, key: str, span: Span) -> OperatingCondition | str:
        model = self.driver.model
        gains, biases = mujoco.mjtGain, mujoco.mjtBias
        is_linear = np.isin(model.actuator_gaintype, [gains.mjGAIN_FIXED, gains.mjGAIN_AFFINE])
        is_linear &= np.isin(model.actuator_biastype, [biases.mjBIAS_NONE, biases.mjBIAS_AFFINE])
        is_linear &= model.actuator_gainprm[:, 0] != 0
        if not is_linear.any() or _GAINS[0] not in self.fields:
            return "no actuator has a gain that can be changed"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            for name in _GAINS:
                self._edit(trial, envs, name, np.s_[is_linear, :3], "*=", value)

        factors = self._drawn(_GAINS[0])[:, is_linear, 0] / model.actuator_gainprm[is_linear, 0]
        label = f"{'lower' if span[1] < 1 else 'higher'} gain"
        values, trained = np.geomspace(*span, _VALUES), _span(factors.round(4))
        return OperatingCondition(
            key, label, "\N{MULTIPLICATION SIGN}", impose, values, 1.0, trained
        )

    def _delay(self, longest: int) -> OperatingCondition | str:
        dt = self.driver.dt
        if not (sensed := [each for each in self.terms if each.is_sensed]):
            return "the policy reads no sensor"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            for term in sensed:
                trial.obs[term.channel].lag[np.ix_(envs, term.indices)] = round(value / dt)

        of_obs, of_drives = lags = longest_lags(self.settings)
        most = dt * (of_obs or 0) + self.driver.model.opt.timestep * (of_drives or 0)
        values = dt * np.geomspace(1, max(longest, 1), _VALUES)
        trained = None if lags == (None, None) else (0.0, most)
        return OperatingCondition("delay", "added delay", "s", impose, values, 0.0, trained, dt)

    def _noise(self) -> OperatingCondition | str:
        if not (sensed := [each for each in self.terms if each.is_sensed]):
            return "the policy reads no sensor"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            for term in sensed:
                trial.obs[term.channel].noise[np.ix_(envs, term.indices)] = value * term.spread

        unit, values = "\N{MULTIPLICATION SIGN} spread", np.geomspace(*_NOISES, _VALUES)
        return OperatingCondition("noise", "added noise", unit, impose, values, 0.0, None)

    def _push(self) -> OperatingCondition | str:
        model = self.driver.model
        base, data = anatomy.torso(model), skeleton.posed(model)
        # Each row is the horizontal velocity that one of the base's degrees of freedom gives it.
        along = np.zeros((model.nv, 2))
        for joint in np.flatnonzero(model.jnt_bodyid == base):
            dof = model.jnt_dofadr[joint]
            if model.jnt_type[joint] == skeleton.FREE:
                along[dof : dof + 2] = np.eye(2)
            elif model.jnt_type[joint] == skeleton.SLIDE:
                along[dof] = data.xaxis[joint, :2].round(6)
        if not along.any() or self._is_carried(base):
            return "the robot has no base that moves sideways"

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            angles = _GOLDEN_ANGLE * trial.seeds[envs] + 0.1
            kicks = np.stack([np.cos(angles), np.sin(angles)], axis=1) @ along.T
            kicks *= value / np.linalg.norm(kicks, axis=1, keepdims=True)
            trial.cues.push[int(_PUSH_AT * self.steps), envs] = kicks

        sizes = self._numbers(r"velocity_kick$|push.*magnitude_range$|push.*velocity_range\.[xy]$")
        if any(
            not on for key, on in self.settings.items() if re.match(r"(pert|push).*enable$", key)
        ):
            sizes = [0.0]
        trained = (0.0, max(map(abs, sizes))) if sizes else None
        values = np.geomspace(*_PUSHES, _VALUES)
        return OperatingCondition("push", "push", "m/s", impose, values, 0.0, trained)

    def _of_field(self, wish: Wish) -> OperatingCondition:
        mask = _mask_of(wish, self.driver.model)

        def impose(trial: Trial, envs: np.ndarray, value: float) -> None:
            trial.edits.append(FieldEdit(wish.name, envs, mask, wish.operation, value))

        drawn = self._drawn(wish.name)[:, mask]
        nominal = np.asarray(get_field(self.driver.model, wish.name))[mask]
        with np.errstate(all="ignore"):
            view = {"=": drawn, "*=": drawn / nominal, "+=": drawn - nominal}[wish.operation]
        trained = _span(view[np.isfinite(view)].round(6)) if np.isfinite(view).any() else None
        unit = "\N{MULTIPLICATION SIGN}" if wish.operation == "*=" else ""
        label = f"added {wish.key}" if wish.operation == "+=" else wish.key
        return OperatingCondition(wish.key, label, unit, impose, np.zeros(0), None, trained)

    def _is_carried(self, base: int) -> bool:
        """Returns whether the body is only one of several alike, such as a finger of a hand."""
        model = self.driver.model
        return bool(
            (model.body_rootid[model.dof_bodyid] == model.body_rootid[base]).sum()
            > (skeleton.lineage(model)[base, model.dof_bodyid].sum())
        )

    def _edit(
        self, trial: Trial, envs: np.ndarray, name: str, index: object, operation: str, value: float
    ) -> None:
        if name in self.fields:
            mask = np.zeros(np.shape(get_field(self.driver.model, name)), bool)
            mask[index] = True  # pyright: ignore[reportCallIssue, reportArgumentType]
            trial.edits.append(FieldEdit(name, envs, mask, operation, value))

    @functools.cached_property
    def _draws(self) -> Fields:
        return self.driver.drawn()

    def _drawn(self, name: str) -> np.ndarray:
        """Returns `[draws, ...]` of a field in training, which may be only the nominal one."""
        nominal = np.asarray(get_field(self.driver.model, name))
        values = self._draws.get(name, nominal[None])
        return values.reshape(len(values), *nominal.shape)

    def _numbers(self, pattern: str) -> list[float]:
        """Returns the numbers in those of the task's settings whose keys match."""
        values = (value for key, value in self.settings.items() if re.search(pattern, key))
        listed = (each for v in values for each in (v if isinstance(v, list | tuple) else [v]))
        return [float(each) for each in listed if isinstance(each, int | float)]


def _span(values: np.ndarray | float) -> Span:
    return float(np.min(values)), float(np.max(values))


def _mask_of(wish: Wish, model: mujoco.MjModel) -> np.ndarray:
    """Returns the numbers of a field that the user means. Raises `Error` if there are none."""
    field = np.asarray(get_field(model, wish.name))
    if field.dtype.kind != "f" or not field.size:
        known = [*_FIELDS, *dir(model), *(f"opt.{name}" for name in dir(model.opt))]
        raise errors.Error(
            f"The model has no field of real numbers that is called {wish.name!r}."
            f"{errors.suggestion(wish.name, set(known) - {wish.name})}"
        )
    index: list[int | np.ndarray] = []
    for axis, part in enumerate(filter(None, wish.inside.split(","))):
        if part.isdecimal() and axis < field.ndim and int(part) < field.shape[axis]:
            index.append(int(part))
        elif part.isdecimal() or axis or not (names := labels.owners(model, wish.name)):
            raise errors.Error(
                f"{wish.name} has the shape {field.shape}, so {wish.key} is not in it."
            )
        elif part not in names:
            raise errors.unknown(f"name in {wish.name}:", part, names)
        else:
            index.append(np.array(names) == part)
    mask = np.zeros(field.shape, bool)
    mask[tuple(index)] = True
    return mask
