"""Decides which of a script's networks is the policy, and which `MjData` is the robot."""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from batchstudio.trainers.deployment.journal import (
    Arrays,
    DataSnapshot,
    JournalModel,
    NetworkCall,
    ScriptJournal,
)

# So many rows are enough for any choice.
_SAMPLE = 200
_EXACT = 0.9999

_T = TypeVar("_T")


class CallRow(NamedTuple):
    """A call, with an `MjData`'s snapshots since the row before. The last is the call's own."""

    call: NetworkCall
    snapshots: list[DataSnapshot]

    @property
    def now(self) -> DataSnapshot:
        return self.snapshots[-1]

    @property
    def ctrl(self) -> np.ndarray:
        """`[steps, nu]`, that of each physics step since the row before."""
        return np.concatenate([each.ctrl for each in self.snapshots])


@dataclasses.dataclass(eq=False)
class PolicyRows:
    """The rows that there would be if one network were the policy and one `MjData` the robot."""

    journal: ScriptJournal
    rows: list[CallRow]

    @property
    def model(self) -> JournalModel:
        return self.journal.models[self.rows[0].now.model]

    @property
    def last(self) -> NetworkCall:
        return self.rows[-1].call

    @functools.cached_property
    def period(self) -> int:
        """The usual number of physics steps between two rows."""
        steps = [len(row.ctrl) for row in self.rows[1:]]
        return max(round(np.median(steps)), 1) if steps else 1

    @functools.cached_property
    def duration(self) -> float:
        """For about how many of the process's physics steps the network was in use."""
        clocks = np.diff([row.call.clock for row in self.rows])
        return len(clocks) * float(np.median(clocks)) if len(clocks) else 0.0

    @functools.cached_property
    def action(self) -> str:
        """The name of the output that is the action."""
        outputs, nu = self.last.outputs, self.model.sizes["ctrl"]
        names = _preferring(list(outputs), lambda name: outputs[name].size == nu)
        return max(_preferring(names, lambda name: "action" in name.lower()), key=self.drive)

    def drive(self, output: str) -> float:
        """Returns how closely the changes of an output go with those of `ctrl`, from 0 to 1.

        It takes the jump of `ctrl` at a call, which a PD law's feedback has little part in.
        """
        rows = self.rows[:_SAMPLE]
        changes = np.diff(stacked([row.call.outputs for row in rows], output), axis=0)
        ctrl = [row.ctrl for row in rows[1:]]
        jumps = {
            index: after[0] - before[-1]
            for index, (before, after) in enumerate(itertools.pairwise(ctrl))
            if len(before) and len(after)
        }
        return _likeness(changes[list(jumps)], np.array(list(jumps.values())))

    def sight(self) -> float:
        """Returns how closely the changes of the inputs go with those of the state, from 0 to 1."""
        inputs, motion = self.sample()
        return _likeness(np.diff(inputs, axis=0), np.diff(motion, axis=0))

    def sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first rows' inputs, and their `qpos` and `qvel`, each as `[rows, size]`."""
        rows = self.rows[:_SAMPLE]
        calls = [row.call.inputs for row in rows]
        inputs = np.hstack([stacked(calls, name) for name in calls[-1]], dtype=float)
        parts = self.model.parts(np.array([row.now.state for row in rows]))
        return inputs, np.hstack([parts["qpos"], parts["qvel"]])


def choose(journal: ScriptJournal) -> tuple[PolicyRows, list[str]] | None:
    """Returns the policy's rows, and the labels of other networks that could have been it."""
    networks = collections.defaultdict(list)
    for call in sorted(journal.calls, key=lambda call: call.number):
        # A warm-up may have another size of batch.
        networks[call.network, next(iter(call.inputs.values())).size].append(call)
    pairings = [
        PolicyRows(journal, rows)
        for calls in networks.values()
        for snapshots in journal.snapshots.values()
        if (rows := _rows(calls, snapshots))
    ]
    if not pairings:
        return None
    likely = _preferring(pairings, lambda each: len(each.rows) > 2)
    likely = _preferring(
        likely, lambda each: each.last.outputs[each.action].size == each.model.sizes["ctrl"]
    )
    likely = rivals = _preferring(likely, lambda each: not _feeds_another(each))
    longest = max(each.duration for each in likely)
    likely = _preferring(likely, lambda each: 2 * each.duration > longest)
    # A network that is called at every physics step, beside a slower one, models the motors.
    likely = _preferring(likely, lambda each: each.period > 1)
    driving = max(likely, key=lambda each: each.drive(each.action))
    network = driving.last.network
    own = [each for each in rivals if each.last.network == network]
    best = max(
        (each for each in own if 2 * len(each.rows) > len(driving.rows)),
        key=lambda each: (each.sight(), each.drive(each.action)),
    )
    others = {each.last.label for each in rivals if each.last.network != network}
    return _joined(best, pairings), sorted(others)


def observations(policy: PolicyRows) -> tuple[Arrays, str | None]:
    """Returns `[rows, size]` of each input that is not a memory, and the policy's file.

    A network whose output is the policy's whole input, such as a normaliser, is a part of the
    policy. Training recorded the observation before it.
    """
    earlier = sorted(policy.journal.calls, key=lambda call: call.number)
    calls, file = [row.call for row in policy.rows], policy.last.file
    found = _without_memory(calls, policy.action)
    for name, values in found.items():
        chain = calls
        while feeding := _feeding(earlier, chain, values):
            inputs = list(_without_memory(feeding, None).values())
            if len(inputs) > 1 or (len(found) > 1 and inputs[0].shape != values.shape):
                break
            chain, values, file = feeding, inputs[0], file or feeding[-1].file
        found[name] = values
    return found, file


def stacked(arrays: Sequence[Arrays], name: str) -> np.ndarray:
    """Returns `[calls, size]` of an input or an output, with zeros for a call that lacks it."""
    like = next(each[name] for each in reversed(arrays) if name in each)
    zeros = np.zeros_like(like)
    values = (each.get(name, zeros) for each in arrays)
    return np.array([each if each.shape == like.shape else zeros for each in values])


def _rows(calls: Sequence[NetworkCall], snapshots: Sequence[DataSnapshot]) -> list[CallRow]:
    """Returns a row for each call. Of several calls in one state, only the last can have acted."""
    rows: list[CallRow] = []
    since: list[DataSnapshot] = []
    for snapshot in snapshots:
        since.append(snapshot)
        count = bisect.bisect_right(calls, snapshot.call, key=lambda call: call.number)
        # The snapshot that is taken at the first step stands for each network's call before it.
        if not count or (snapshot.steps and calls[count - 1].number != snapshot.call):
            continue
        call = calls[count - 1]
        was_reset = snapshot.steps and any(each.was_rewound or each.was_moved for each in since)
        if not rows or rows[-1].now.steps < snapshot.steps or was_reset:
            rows.append(CallRow(call, since))
        # After an `MjData`'s last step, the later calls may be for another one.
        elif snapshot.steps < snapshots[-1].steps:
            rows[-1].snapshots.extend(since)
            rows[-1] = CallRow(call, rows[-1].snapshots)
        since = []
    return rows


def _joined(best: PolicyRows, pairings: Sequence[PolicyRows]) -> PolicyRows:
    """Adds the episodes for which the script has made a new `MjData`, and drops a warm-up."""
    parts = [best.rows]
    for each in sorted(pairings, key=lambda each: -len(each.rows)):
        if (each.last.network, each.model.robot) == (best.last.network, best.model.robot):
            first, last = each.rows[0].call.number, each.last.number
            is_apart = all(last <= p[0].call.number or p[-1].call.number <= first for p in parts)
            if is_apart and len(each.rows) > 1:
                parts.append(each.rows)
    rows, *later = sorted(parts, key=lambda part: part[0].call.number)
    rows = rows[1:] if _begins_with_warm_up(PolicyRows(best.journal, rows)) else rows
    calls_before_stepping = not rows[0].now.steps
    for part in later:
        if rows[-1].call is not part[0].call:
            rows = rows + part
        else:
            rows = rows[:-1] + part if calls_before_stepping else rows + part[1:]
    return PolicyRows(best.journal, rows)


def _begins_with_warm_up(pairing: PolicyRows) -> bool:
    """Returns whether the first call is outside the script's loop, and unlike the calls in it."""
    first, *rest = pairing.rows
    if not rest or any(row.call.site == first.call.site for row in rest):
        return False
    inputs, motion = pairing.sample()
    is_repeated = sum(call.site == first.call.site for call in pairing.journal.calls) > 1
    if is_repeated or (inputs[0] == inputs[0, 0]).all():
        return True
    # An input that copies a number of the state, or of the last action, must do so from the start.
    actions = stacked([row.call.outputs for row in pairing.rows[:_SAMPLE]], pairing.action)
    for seen, known in ((inputs, motion), (inputs[1:], actions[:-1])):
        fits = _squared_correlations(seen[1:], known[1:])
        misses = []
        for column in np.flatnonzero(fits.max(axis=1, initial=0) > _EXACT):
            x, y = known[:, fits[column].argmax()], seen[:, column]
            line = np.polyfit(x[1:] - x[1], y[1:], 1)
            misses.append(abs(np.polyval(line, x[0] - x[1]) - y[0]) > 0.1 * y[1:].std())
        if len(seen) > 4 and 2 * sum(misses) > len(misses):
            return True
    return False


def _feeds_another(pairing: PolicyRows) -> bool:
    """Returns whether a network's output goes into another's input before the next step."""
    call = pairing.rows[len(pairing.rows) // 2].call
    output = call.outputs[pairing.action].astype(np.float32)
    return any(
        output.any() and output.tobytes() in values.astype(np.float32).tobytes()
        for other in pairing.journal.calls
        if other.clock == call.clock and other.number > call.number
        if other.network != call.network
        for values in other.inputs.values()
    )


def _feeding(
    everything: Sequence[NetworkCall], calls: Sequence[NetworkCall], values: np.ndarray
) -> list[NetworkCall] | None:
    """Returns the calls of another network whose outputs became the `values` of some calls."""

    def before(call: NetworkCall) -> list[NetworkCall]:
        end = bisect.bisect_left(everything, call.number, key=lambda each: each.number)
        earlier = (everything[index] for index in range(end - 1, -1, -1))
        return list(itertools.takewhile(lambda each: each.network != call.network, earlier))

    for network in dict.fromkeys(each.network for each in before(calls[-1])):
        found = [next((e for e in before(call) if e.network == network), None) for call in calls]
        feeding = [each for each in found if each is not None]
        if len(feeding) == len(calls):
            outputs = [each.outputs for each in feeding]
            if any(_rises_with(values, stacked(outputs, name)) for name in outputs[-1]):
                return feeding
    return None


def _without_memory(calls: Sequence[NetworkCall], action: str | None) -> Arrays:
    """Returns the inputs, but for those that are an output of the call before."""
    given, returned = [call.inputs for call in calls], [call.outputs for call in calls]
    inputs = {name: stacked(given, name) for name in given[-1]}
    memories = [stacked(returned, name)[:-1] for name in returned[-1] if name != action]
    names = _preferring(
        list(inputs), lambda name: not any(_mostly_equal(inputs[name][1:], m) for m in memories)
    )
    return {name: inputs[name] for name in names}


def _rises_with(values: np.ndarray, source: np.ndarray) -> bool:
    """Returns whether `values` are `source`, perhaps after a clip or an activation function."""
    if values.shape != source.shape or _mostly_equal(values, source):
        return values.shape == source.shape
    # Below 0, some activation functions fall.
    is_positive = source > 0
    changes = np.diff(values[is_positive][np.argsort(source[is_positive])].astype(float))
    return bool(changes.any() and (changes > -1e-5).all())


def _mostly_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a.shape != b.shape:
        return False
    is_equal = (a == b) | (np.isnan(a) & np.isnan(b))
    return 2 * is_equal.sum() >= a.size


def _preferring(items: list[_T], test: Callable[[_T], bool]) -> list[_T]:
    """Returns the items that pass a test, or all of them if none does."""
    return [each for each in items if test(each)] or items


def _likeness(a: np.ndarray, b: np.ndarray) -> float:
    """Returns how well one column of `b` explains each column of `a`, on average."""
    return float(_squared_correlations(a, b).max(axis=1, initial=0).mean()) if len(a) > 1 else 0.0


def _squared_correlations(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Returns `[columns of a, columns of b]`, with 0 for one that is constant or not finite."""
    with np.errstate(all="ignore"):
        a, b = (each.astype(float) - each[:1] for each in (a, b))
        a, b = (each - each.sum(axis=0) / len(each) for each in (a, b))
        squares = (a.T @ b) ** 2 / np.outer((a * a).sum(axis=0), (b * b).sum(axis=0))
    return np.where(np.isfinite(squares), squares, 0)
