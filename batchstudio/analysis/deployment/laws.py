"""What training says each of a policy's inputs and each joint's target must be."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from batchstudio.analysis.deployment.pair import Pair, short
from batchstudio.analysis.meaning import actions, observations, quantities
from batchstudio.analysis.meaning.actions import ActionMeaning
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier

ADDED_TO = "the default pose", "the joint's position", "the last target"
_SURE = 5.0  # standard errors


@dataclasses.dataclass(frozen=True)
class Law:
    """In training, one number is `offset + scale * quantity`, plus noise.

    Attributes:
        index: Its position among the policy's inputs, or its actuator's id in training.
        place: What the user calls it, such as `obs[9]`.
        is_target: Whether it is a joint's target, and no input.
        term: It is the same for the numbers that a task computes together.
        quantity: The quantity's name, or "" if it is not known what the number holds.
        part: Which of its numbers. An action goes by the name of its joint.
        lag: The steps by which the quantity is older than the row.
        scale_error: The standard error of `scale`.
        centre: The quantity's mean. The law is known best there.
        level_error: The standard error of the number there.
        spread: The number's standard deviation, with its noise.
        span: Its lowest and highest value.
        smoothing: The weight of its last value in its next one.
        is_clipped: Whether training is seen to clip it at the ends of its `span`.
        added_to: For a target, which of `ADDED_TO` the scaled action is added to.
    """

    index: int
    place: str
    is_target: bool
    term: int
    spread: float
    span: tuple[float, float]
    quantity: str = ""
    site: str | None = None
    part: str = ""
    lag: float = 0.0
    scale: float = 1.0
    offset: float = 0.0
    noise: float = 0.0
    scale_error: float = 0.0
    centre: float = 0.0
    level_error: float = 0.0
    smoothing: float = 0.0
    is_clipped: bool = False
    added_to: int = 0

    @property
    def unit(self) -> float:
        """The size in this number of one unit of what it stands for, such as one radian."""
        return 1.0 if self.is_target else abs(self.scale)

    @property
    def negligible(self) -> float:
        """A miss that says nothing, since the law itself is known no better."""
        return 2e-3 * self.spread + _SURE * self.level_error

    @property
    def is_checkable(self) -> bool:
        """A command is not, since nothing records what the script meant it to be."""
        return bool(self.quantity) and not self.quantity.startswith(quantities.COMMAND)


def action_names(pair: Pair) -> list[str]:
    """Returns for each action the name of the joint that it drives in training, or its index."""
    names = [f"action[{at}]" for at in range(math.prod(pair.training.channels.get("action", (0,))))]
    for meaning in reversed(actions.of(pair.training)):
        names[meaning.index] = meaning.name
    return names


def of_inputs(pair: Pair, rows: Excerpt, channels: Sequence[str]) -> list[Law]:
    """Returns a law for each number of some of training's channels, one channel after another."""
    sizes = [rows[name].shape[2] for name in channels]
    firsts = dict(zip(channels, np.cumsum([0, *sizes]).tolist(), strict=False))
    seen = np.dstack([rows[name] for name in channels])[rows.is_sound]
    spreads, lows, highs = (f(seen, axis=0).tolist() for f in (np.nanstd, np.nanmin, np.nanmax))
    laws = [
        Law(at, f"obs[{at}]", False, -1, spreads[at], (lows[at], highs[at]))
        for at in range(sum(sizes))
    ]
    terms = observations.of_excerpt(rows, observations.channels_of(pair.training.store, channels))
    renamed = {}
    if "action" in rows:
        renamed = dict(zip(rows.given_names("action"), action_names(pair), strict=True))
    means = np.nanmean(seen, axis=0)
    for number, term in enumerate(terms):
        for each in term.components:
            at = firsts[term.channel] + each.index
            motion = math.sqrt(
                max(spreads[at] ** 2 - each.noise**2, (0.1 * each.noise) ** 2, 1e-18)
            )
            level_error = each.noise / math.sqrt(len(seen))
            laws[at] = dataclasses.replace(
                laws[at],
                term=number,
                quantity=term.quantity,
                site=term.site,
                part=renamed[each.part] if term.quantity == quantities.ACTION else each.part,
                lag=term.lag,
                scale=each.scale,
                offset=each.offset,
                noise=each.noise,
                scale_error=abs(each.scale) * level_error / motion,
                centre=(means[at] - each.offset) / each.scale,
                level_error=level_error,
                is_clipped=each.clip is not None
                or (term.quantity == quantities.ACTION and _is_clipped(rows["action"])),
            )
    return _with_shared_scales(laws)


def _with_shared_scales(laws: list[Law]) -> list[Law]:
    """Gives a quantity's numbers one scale where they may have it. Some hardly move in training."""
    groups = collections.defaultdict(list)
    for law in laws:
        groups[law.quantity].append(law)
    for group in (each for name, each in groups.items() if name):
        scales, errors = np.transpose([(law.scale, law.scale_error + 1e-9) for law in group])
        is_shared = np.abs(scales - scales[errors.argmin()]) < _SURE * errors + 1e-4 * abs(scales)
        weights = is_shared / errors**2
        shared, error = weights @ scales / weights.sum(), weights.sum() ** -0.5
        # People choose round scales.
        rounded = (float(f"{shared:.{digits}g}") for digits in range(1, 18))
        shared = next(each for each in rounded if abs(each - shared) <= 3 * error)
        for law in (each for each, shares in zip(group, is_shared, strict=True) if shares):
            offset = law.offset + (law.scale - shared) * law.centre
            laws[law.index] = dataclasses.replace(
                law, scale=float(shared), offset=float(offset), scale_error=float(error)
            )
    return laws


def of_targets(pair: Pair, rows: Excerpt, meanings: Mapping[int, ActionMeaning]) -> list[Law]:
    """Returns a law for the target of each of some joints, given their actions' meanings."""
    names, model, laws = action_names(pair), pair.trained_model, []
    for meaning in meanings.values():
        action = earlier(rows["action"][..., meaning.index], meaning.lag)[rows.is_sound]
        ctrl = rows["ctrl"][..., meaning.actuator][rows.is_sound]
        targets = meaning.offset + meaning.scale * action
        if not (meaning.in_script or meaning.is_relative) and np.ptp(ctrl):
            # The task or the model may clip a `ctrl`, which is then the target in other units.
            if model.actuator_ctrllimited[meaning.actuator]:
                ctrl = ctrl.clip(*model.actuator_ctrlrange[meaning.actuator])
            is_inside = (ctrl > ctrl.min()) & (ctrl < ctrl.max())
            if is_inside.sum() > 2 and not meaning.smoothing:
                targets = np.polyval(np.polyfit(ctrl[is_inside], targets[is_inside], 1), ctrl)
        laws.append(
            Law(
                index=meaning.actuator,
                place=f"the target of {short(meaning.name)}",
                is_target=True,
                term=0,
                spread=float(np.nanstd(targets)),
                span=(float(np.nanmin(targets)), float(np.nanmax(targets))),
                quantity=quantities.ACTION,
                part=names[meaning.index],
                lag=meaning.lag,
                scale=meaning.scale,
                offset=meaning.offset,
                smoothing=meaning.smoothing,
                is_clipped=_is_clipped((targets - meaning.offset) / meaning.scale),
                added_to=meaning.is_relative + meaning.accumulates,
            )
        )
    return laws


def _is_clipped(action: np.ndarray) -> bool:
    """Returns whether actions often stop at one size on both sides, as no joint's range has it."""
    size = np.nanmax(np.abs(action), initial=0)
    return size > 0 and all(np.isclose(action, end, 1e-3).sum() >= 3 for end in (size, -size))
