"""Finds terms of the reward that never pay, have the wrong sign or swamp the rest, and clipping."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from batchstudio.analysis import progress, skeleton
from batchstudio.analysis.checks import evidence
from batchstudio.analysis.checks.registry import (
    FAULT,
    NOTE,
    WARNING,
    Finding,
    LoggedRun,
    check,
    newest_history,
)
from batchstudio.analysis.measures import ledger, policy, reading
from batchstudio.analysis.measures.ledger import FALL, GOAL, Term
from batchstudio.analysis.numerics import standardised_ranks
from batchstudio.analysis.wording import counted, times
from batchstudio.history.base_history import BaseHistory

_MIN_ROWS, _MIN_STEPS = 200, 20
# A term has one sign if this share of its values that are not 0 have it.
_ONE_SIGN, _MIN_SIGNED_ROWS = 0.99, 5
# A kernel is too narrow if it pays less than these shares of its weight, on average and mostly.
_NARROW_MEAN, _NARROW_MEDIAN = 0.02, 1e-4
# A humanoid that flails earns only 0.5% of a stock bonus for its angular velocity.
_NARROW_MEAN_OF_OTHERS = 5e-4
# A policy has had its chance at a goal after this many steps.
_PATIENCE_STEPS = 2000
# The stock penalties on an untrained robot's actions come to twice the other terms.
_PENALTY_SWAMPS, _PENALTY_SWAMPS_WITH_SKILL, _BONUS_SWAMPS = 7.0, 4.0, 20.0
# The shares of clipped rows that count: at all, for a policy with some skill, and for any policy.
# Playground's untrained Go1 has 99%, from a dozen penalties that come to 7 times its pay.
_CLIPPED, _CLIPPED_WITH_SKILL, _ALL_CLIPPED = 0.5, 0.9, 0.995
_HOPELESS_DEFICIT, _DOMINANT = 25.0, 0.6
# The rank correlations of a term with something undesired: if the term is its cost, if it is a
# kernel of an error that is measured a little differently, and if its name also says what it is.
_EXACT, _CLOSE, _AS_NAMED = 0.99, 0.9, 0.6
_DISCOURAGES = 0.3
_MAX_CORRELATED_ROWS = 2000

_TRACKING = r"track\w*"
_TURN = r"ang\w*|yaw|turn\w*|rot\w*"
_ALIVE = r"alive|surviv\w+|healthy"
_UPRIGHT = r"upright|orientation|tilt|flat"
# These are paid only once the robot has got up.
_AT_REST = r"still|stand\w*|posture"
_COST = (
    r"penalt\w+|pen|costs?|l1|l2|err|errors?|deviation|rate|torques?|energy|power|effort|jerk|acc|"
    r"accel\w*|slip\w*|slide|drag|stumble|collisions?|limits?|impact|undesired|vel_z|ang_vel_xy|"
    r"(?:joint|dof)_vel\w*|soft_landing"
)
# With one of these, a cost's name is that of a bonus for keeping the cost low.
_KERNEL = rf"no|not|small|low|min|exp|tanh|kernel|avoid\w*|free|within|bonus|{_TRACKING}"
_MAIN_COST = rf"dist|distance|err|errors?|state|{_TRACKING}|{GOAL}"
_MISSES_SPEED = "the base misses the commanded velocity"
_MISSES_TURN = "the base misses the commanded turn"
_TILTS, _ROCKS, _MOVES = "the base tilts", "the base rocks", "the joints move"
_TITLES = {
    "wrong_sign": "A term has the wrong sign",
    "never_pays": "A bonus never pays",
    "swamps": "One term swamps the rest",
    "clipped": "The reward is clipped",
}


@check(order=50, clips="some")
def reward(history: BaseHistory) -> Iterator[Finding]:
    if not (batch := _TypicalLedger(history)).is_enough:
        return
    with np.errstate(all="ignore"):
        flipped = [found for term in batch.values if (found := _wrong_sign(batch, term))]
        unpaid = [found for term in batch.values if (found := _never_pays(batch, term))]
        swamping, clipped = _swamps(batch), _clipped(batch)
    yield from filter(None, (*flipped, swamping, *unpaid, clipped))


@check(of="run", title=_TITLES["never_pays"], order=50)
def reward_of_stalled_run(run: LoggedRun) -> Iterator[Finding]:
    """Yields what is ordinary for a young policy, but not for one that has stopped improving."""
    index = run.reader.read()
    steps = progress.steps_of(index)
    if len(steps) < progress.YOUNG_STEPS or progress.TrainingProgress.of(index).is_improving:
        return
    if (newest := newest_history(run)) is None:
        return
    # Random actions say nothing of what a policy could reach, unless a learner has had its chance.
    if policy.is_untrained(newest) and not (
        progress.has_learner(index) and len(steps) >= _PATIENCE_STEPS
    ):
        return
    until = f"up to {progress.when(index, steps[-1])}"
    if (batch := _TypicalLedger(newest)).is_enough and (found := _clipped(batch, has_stalled=True)):
        yield found.extended(f"The policy has stopped improving, and it is still so {until}.")
    # A curriculum may have switched a bonus on only lately.
    changed = {each.key for each in index.setup.changed(steps.stop - _PATIENCE_STEPS, steps.stop)}
    for term in ledger.terms_among(index.fine.curves, index.setup.settings):
        has_paid = np.nan_to_num(index.fine.curves[term.channel]).any()
        is_due = len(steps) >= _PATIENCE_STEPS and term.setting not in changed
        if is_due and not has_paid and (bonus := _as_bonus(term)):
            text = (
                f"{bonus} has not paid once {until}, and the policy has stopped improving. Check "
                "its condition and its threshold. If they are right, add a term that leads there."
            )
            values = {"weight": term.weight, "mean": 0.0, "steps": len(steps)}
            topic = f"never_pays/{term.name}"
            yield Finding("reward", WARNING, text, channel=term.channel, values=values, topic=topic)


class _TypicalLedger:
    """The ledger of the envs that stand for the batch. Each array is `[steps, envs]`."""

    def __init__(self, history: BaseHistory) -> None:
        self.history, self.ledger = history, ledger.ledger_of(history)
        self.positions = history.store.typical
        self.is_known = self.ledger.is_known[:, self.positions]
        self.values = {term: each[:, self.positions] for term, each in self.ledger.values.items()}

    @property
    def is_enough(self) -> bool:
        has_rows = len(self.is_known) >= _MIN_STEPS and self.is_known.sum() >= _MIN_ROWS
        return bool(self.values and has_rows)

    def read(self, channel: str) -> np.ndarray:
        return self.history.read(channel)[:, self.positions]

    def finding(
        self,
        severity: str,
        topic: str,
        text: str,
        term: Term,
        values: dict[str, float],
        explains: Sequence[str] = (),
        undesired: str = "",
    ) -> Finding:
        """Returns a finding at a row in which a term is large, but not at its most extreme.

        `undesired` is the quantity that the term pays for, if there is one.
        """
        sizes = np.where(self.is_known, np.abs(self.values[term]), -1).ravel()
        rows = np.flatnonzero(sizes > 0 if sizes.max() > 0 else sizes == 0)
        chosen = rows[np.argsort(sizes[rows], kind="stable")[len(rows) * 9 // 10]]
        row, column = np.unravel_index(chosen, self.is_known.shape)
        place = reading.place(self.history, row, self.positions[column])
        values = values if term.weight is None else values | {"weight": term.weight}
        channel = "reward" if topic == "clipped" else term.channel
        finding = Finding("reward", severity, text, *place, channel, None, values, topic=topic)
        shown = [
            evidence.lines(self.history, row, self.positions[column], *each)
            for each in self._proof(topic, term, int(column), undesired)
        ]
        title = _TITLES[topic.split("/")[0]]
        return dataclasses.replace(finding, title=title, explains=explains, evidence=shown)

    def _proof(
        self, topic: str, term: Term, column: int, undesired: str
    ) -> Iterator[tuple[str, dict[str, np.ndarray]]]:
        """Yields the titles and the lines that show a finding in one env."""
        own = self.values[term][:, column]
        total = np.sum([each[:, column] for each in self.values.values()], axis=0)
        if undesired:
            yield f"How much {undesired}", {"size": self.undesired[undesired][:, column]}
        elif topic == "clipped":
            reward = self.read("reward")[:, column]
            values = {"reward": reward, "sum of the terms": total, f"term {term.name}": own}
            yield "The reward against its terms", values
        elif not topic.startswith("wrong_sign"):
            yield "The term against the rest", {term.name: own, "all other terms": total - own}

    @functools.cached_property
    def means(self) -> dict[Term, float]:
        """Each term's mean in the median env, which a few envs that run away cannot move."""
        counts = self.is_known.sum(axis=0)
        return {
            term: float(np.median(each.sum(axis=0)[counts > 0] / counts[counts > 0]))
            for term, each in self.values.items()
        }

    @functools.cached_property
    def base(self) -> tuple[int, int] | None:
        """Where the robot's free joint is in `qpos` and `qvel`, if it has a velocity command."""
        model = self.history.store.origin.models.nominal
        joint = skeleton.base_joint(model)
        if joint is None or self.history.channels.get("command") != (3,):
            return None
        return model.jnt_qposadr[joint], model.jnt_dofadr[joint]

    @functools.cached_property
    def undesired(self) -> dict[str, np.ndarray]:
        """Quantities that tasks charge for and never pay for, by the words that describe them."""
        found, qvel = {}, self.read("qvel").astype(float)
        if "action" in self.history.channels:
            action = reading.typical(self.history, "action")
            change = np.diff(action, axis=0, prepend=np.nan)
            found["the action changes"] = (change**2).sum(axis=2)
            if action.shape[2] > 1:
                found["the action grows"] = (action**2).sum(axis=2)
        if self.base is not None:
            (at, dof), command = self.base, self.read("command")
            xmat = skeleton.rotations(self.read("qpos")[..., at + 3 : at + 7])
            velocity = np.einsum("...ji,...j->...i", xmat, qvel[..., dof : dof + 3])
            found |= {
                _MISSES_SPEED: ((velocity - command)[..., :2] ** 2).sum(axis=2),
                _MISSES_TURN: (qvel[..., dof + 5] - command[..., 2]) ** 2,
                _TILTS: 1 - xmat[..., 2, 2],
                "the base bounces": qvel[..., dof + 2] ** 2,
                _ROCKS: (qvel[..., dof + 3 : dof + 5] ** 2).sum(axis=2),
            }
        return found | {_MOVES: (qvel**2).sum(axis=2)}

    @functools.cached_property
    def plain_rows(self) -> np.ndarray:
        """The flat indices of some rows that are away from resets, and are finite."""
        is_plain = self.is_known & (self.read("episode_step") > 1) & (self.read("done") == 0)
        rows = np.flatnonzero(is_plain & np.isfinite(list(self.undesired.values())).all(axis=0))
        return rows[:: len(rows) // _MAX_CORRELATED_ROWS + 1]

    @functools.cached_property
    def _ranks_of_undesired(self) -> np.ndarray:
        columns = [each.flat[self.plain_rows] for each in self.undesired.values()]
        return standardised_ranks(np.column_stack(columns)).T

    def correlations(self, term: Term) -> dict[str, float]:
        """Returns a term's rank correlation with each undesired quantity."""
        if len(self.plain_rows) < _MIN_ROWS // 2:
            return dict.fromkeys(self.undesired, 0.0)
        found = self._ranks_of_undesired @ standardised_ranks(
            self.values[term].flat[self.plain_rows]
        )
        return dict(zip(self.undesired, found.tolist(), strict=True))


def _wrong_sign(batch: _TypicalLedger, term: Term) -> Finding | None:
    values = batch.values[term][batch.is_known]
    signed = values[values != 0]
    if len(signed) < _MIN_SIGNED_ROWS or not batch.ledger.are_weighted:
        return None
    pays, charges = ((sign * signed > 0).mean() >= _ONE_SIGN for sign in (1, -1))
    if not (pays or charges):
        return None
    correlations = batch.correlations(term)
    needed = _needed_correlations(term)
    what = max(correlations, key=lambda each: correlations[each] - needed.get(each, _EXACT))
    # A sine is largest where it changes least, so the cost of one what may pay for another.
    is_seen = correlations[what] > needed.get(what, _EXACT) and min(correlations.values()) > -_EXACT
    is_negated = pays and (term.weight or 0) < 0
    discourages = -min(correlations.values()) > max(*correlations.values(), _DISCOURAGES)
    if not (is_seen or (not discourages and (is_negated or _contradicts_name(term, values, pays)))):
        return None

    mean = float(values.mean())
    text = (
        f"The reward's term {term.name} {'pays' if pays else 'charges'} {abs(mean):.3g} on average"
    )
    if is_seen:
        text += (
            f", and the policy gains as {what}, with a rank correlation of "
            f"{correlations[what]:.2f}. So its sign is wrong."
        )
    elif is_negated:
        text += ", though its weight is that of a penalty."
    else:
        text += f", though by its name it is a {'penalty' if pays else 'bonus'}."
    if is_negated:
        text += (
            f" Its function is negative and so is {term.setting}, which is {term.weight:g}. "
            "Remove one of the two minus signs."
        )
    elif term.weight is not None:
        text += f" Change the sign of {term.setting}, which is {term.weight:g}."
    else:
        text += " Check the sign of its weight."
    numbers = {"mean": mean} | ({"correlation": correlations[what]} if is_seen else {})
    symptoms = [f"reward/swamps/{term.name}"]
    symptoms += ["reward/clipped", "reward/quitting_pays"] if charges else []
    severity = FAULT if is_seen and correlations[what] > _CLOSE else WARNING
    topic = f"wrong_sign/{term.name}"
    return batch.finding(severity, topic, text, term, numbers, symptoms, what if is_seen else "")


def _needed_correlations(term: Term) -> dict[str, float]:
    """Returns the correlations that prove a wrong sign, where they differ from `_EXACT`."""
    is_tracking = term.is_named(_TRACKING)
    return {
        **dict.fromkeys((_MISSES_SPEED, _MISSES_TURN), _AS_NAMED if is_tracking else _CLOSE),
        _ROCKS: _AS_NAMED if is_tracking and term.is_named(_TURN) else _EXACT,
        # Some tasks pay for a handstand, and many for motion.
        _TILTS: _AS_NAMED if term.is_named(_UPRIGHT) else np.inf,
        _MOVES: np.inf,
    }


def _contradicts_name(term: Term, values: np.ndarray, pays: bool) -> bool:
    """Returns whether a term that only pays is named as a cost, or the reverse."""
    is_cost = term.is_named(_COST) and not term.is_named(_KERNEL)
    if not pays:
        is_bonus = term.is_named(rf"{_ALIVE}|success|bonus") and not term.is_named(rf"not?|{_COST}")
        is_kernel = (term.weight or 0) < 0 and ledger.has_word(term.function, "exp|reward")
        return is_bonus or (is_kernel and not is_cost)
    if term.is_named(rf"terminat\w+|{FALL}") and not term.is_named(rf"{_KERNEL}|{GOAL}"):
        return bool((values != 0).mean() < 0.25)
    # A bonus for keeping a cost low is often near its top. A cost has a long tail.
    return is_cost and bool((values > 0.95 * values.max()).mean() < 0.25)


def _never_pays(batch: _TypicalLedger, term: Term) -> Finding | None:
    values = batch.values[term][batch.is_known]
    is_tracking = term.is_named(_TRACKING) and not term.is_named(GOAL)
    if (values < 0).any() or (term.weight is not None and term.weight <= 0):
        return None
    setup, steps = batch.history.setup, batch.history.steps
    if any(each.key == term.setting for each in setup.changed(steps[0], steps[-1])):
        return None
    rows, topic = counted(len(values), "row"), f"never_pays/{term.name}"
    mean, median = float(values.mean()), float(np.median(values))
    if values.any():
        # Some loops record their terms times the length of a step.
        size = min(term.weight or np.inf, _size_of_others(batch, term))
        is_easy = is_tracking and not term.is_named(_TURN)
        share = _NARROW_MEAN if is_easy else _NARROW_MEAN_OF_OTHERS
        top = values.max() if term.weight is None else size
        if not (mean < share * size and median < _NARROW_MEDIAN * top):
            return None
        if not is_tracking and not _is_kernel_within_reach(batch, term):
            return None
        text = (
            f"The reward's term {term.name} almost never pays: it averages {mean:.2g} over {rows}, "
            f"with a median of {median:.2g}"
            + ("" if term.weight is None else f" and a weight of {term.weight:g}")
            + ". Its kernel is too narrow to tell a near miss from a wide one. Raise its sigma or "
            "std to about the size of the errors."
        )
        numbers = {"mean": mean, "median": median, "rows": len(values)}
        return batch.finding(WARNING, topic, text, term, numbers, explains=["reward/clipped"])
    if not (bonus := _as_bonus(term)):
        return None
    text = f"{bonus} is 0 in all {rows}. "
    is_staged = not is_tracking and _may_be_out_of_reach(batch, term)
    if is_staged:
        text += "The policy may not have reached it yet. If it stays so, check its condition."
    elif is_tracking:
        text += "Its kernel may be too narrow: raise its sigma or std, and check what it compares."
    else:
        text += (
            "So it teaches nothing. Check its threshold or its kernel's width, and what it reads."
        )
    numbers = {"mean": 0.0, "rows": len(values)}
    return batch.finding(NOTE if is_staged else WARNING, topic, text, term, numbers)


def _as_bonus(term: Term) -> str:
    """Returns the start of a sentence that says why a term should pay, or "" if it need not."""
    if term.weight is None:
        is_bonus = term.is_named(rf"{_TRACKING}|{_ALIVE}|succe\w+|goals?|reach\w*|bonus")
        is_bonus &= not term.is_named(rf"not?|{_COST}|{FALL}")
        return f"The reward's term {term.name} is named as a bonus, but" * is_bonus
    return f"The reward's term {term.name} has the weight {term.weight:g}, but" * (term.weight > 0)


def _is_kernel_within_reach(batch: _TypicalLedger, term: Term) -> bool:
    """Returns whether a term pays a little in most rows, and should pay more by now."""
    is_dense = (batch.values[term][batch.is_known] > 0).mean() > 0.5
    if not is_dense or _may_be_out_of_reach(batch, term):
        return False
    return not policy.is_untrained(batch.history)


def _size_of_others(batch: _TypicalLedger, term: Term) -> float:
    """Returns the size that the other terms have together, or infinity if they are all 0."""
    return sum(abs(mean) for other, mean in batch.means.items() if other != term) or np.inf


def _may_be_out_of_reach(batch: _TypicalLedger, term: Term) -> bool:
    """Returns whether a bonus may be for a later stage of the task, or for a rare event."""
    if term.is_named(rf"{GOAL}|{_AT_REST}") and not term.is_named("foot|feet"):
        return True
    model = batch.history.store.origin.models.nominal
    if len(skeleton.prop_joints(model)) and model.nu and batch.base is None:
        return True
    # A robot that has only just begun may still be on its way down to the ground.
    return len(batch.history.steps) * batch.history.dt < 1


def _swamps(batch: _TypicalLedger) -> Finding | None:
    if not batch.ledger.are_weighted:
        return None
    is_going = batch.is_known & (batch.read("done") == 0)
    rows = max(is_going.sum(), 1)
    term = max(batch.means, key=lambda each: abs(batch.means[each]))
    mean, own = batch.means[term], batch.values[term]
    others = {each: values for each, values in batch.values.items() if each != term}
    bonuses = [each for each in others if (others[each][is_going] > 0).sum() > 0.75 * rows]
    rest = sum(np.abs(values[is_going]).sum() / rows for values in others.values())
    if not bonuses or not rest or np.abs(own[is_going]).sum() < np.abs(own).sum() / 2:
        return None
    is_beside_task = any(each.is_named(_TRACKING) for each in bonuses)
    if mean < 0:
        is_main = term.is_named(_MAIN_COST) and not is_beside_task
        needed = _PENALTY_SWAMPS
        if -mean > _PENALTY_SWAMPS_WITH_SKILL * rest and policy.has_learnt(batch.history):
            needed = _PENALTY_SWAMPS_WITH_SKILL
    else:
        is_task = term.is_named(rf"{_TRACKING}|{GOAL}|forward|progress|task|main")
        is_idle = term.is_named(_ALIVE) or np.ptp(own[is_going]) == 0
        is_main = not (is_idle or is_beside_task or (len(bonuses) > 1 and not is_task))
        # What the other bonuses could pay counts, since a young policy earns little of it.
        needed, rest = _BONUS_SWAMPS, max(rest, sum(np.quantile(others[b], 0.99) for b in bonuses))
    if is_main or abs(mean) < needed * rest:
        return None
    ratio = abs(mean) / (sum(abs(batch.means[each]) for each in others) or rest)
    lowered = "its weight" if term.weight is None else f"{term.setting}, which is {term.weight:g}"
    text = (
        f"The reward's term {term.name} swamps the rest: it averages {mean:.3g}, which is "
        f"{times(ratio)} all other terms together. The policy will learn little but to "
        f"{'avoid' if mean < 0 else 'collect'} it. Check its units, and scale down {lowered}."
    )
    symptoms = ["reward/clipped"] if mean < 0 else []
    numbers = {"mean": mean, "ratio": ratio}
    return batch.finding(WARNING, f"swamps/{term.name}", text, term, numbers, explains=symptoms)


def _clipped(batch: _TypicalLedger, has_stalled: bool = False) -> Finding | None:
    if batch.ledger.reward is None:
        return None
    total = np.sum(list(batch.values.values()), axis=0)[batch.is_known]
    reward = batch.ledger.reward[:, batch.positions][batch.is_known]
    share = float(((reward == 0) & (total < 0)).mean())
    if share < _CLIPPED or (reward < 0).mean() > 0.01:
        return None
    paid = sum(mean for mean in batch.means.values() if mean > 0)
    charged = -sum(mean for mean in batch.means.values() if mean < 0)
    term = min(batch.means, key=batch.means.__getitem__)
    is_lopsided = charged > _HOPELESS_DEFICIT * paid or -batch.means[term] > _DOMINANT * charged
    is_wrong = has_stalled or (share > _ALL_CLIPPED and is_lopsided)
    if is_lopsided or share > _CLIPPED_WITH_SKILL:
        is_wrong |= not policy.is_untrained(batch.history)
    text = (
        f"The reward is clipped to 0 in {share:.1%} of the rows, since its terms charge "
        f"{charged:.3g} and pay only {paid:.3g}. The largest penalty is {term.name}, with "
        f"{batch.means[term]:.3g}. "
    )
    if is_wrong:
        text += "A reward of 0 teaches nothing, so lower the penalties, or phase them in."
    else:
        text += "That is common while a policy is young. If it lasts, lower the penalties."
    numbers = {"share": share, "paid": paid, "charged": charged}
    severity = WARNING if is_wrong else NOTE
    return batch.finding(severity, "clipped", text, term, numbers)
