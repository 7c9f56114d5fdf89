"""Joins the rows of a batch's taps, and hands them to the recorder."""

import dataclasses
import itertools
import operator
import re
from collections.abc import Mapping, Sequence

import numpy as np

from batchstudio import errors
from batchstudio.history.schema import autoreset
from batchstudio.history.schema import channels as naming
from batchstudio.probe.recorder import Recorder
from batchstudio.trainers import launch
from batchstudio.trainers.gymnasium.tap import REPEATS, Form, Row, term_name

_NEWS = operator.itemgetter(2)
_COST = re.compile(r"cost|penalty")
_REST = naming.REWARD_TERMS + "other"


class Batcher:
    """Takes one row of each env in each step. After a problem, it closes the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._reader: _Reader | None = None
        self._forms: dict[int, Form] = {}
        self._has_skipped = False

    def add(self, rows: Sequence[Row]) -> None:
        is_plain = self._reader and not self._has_skipped and not any(map(_NEWS, rows))
        if is_plain or self._prepare(rows):
            self._recorder.add(rows)

    def skip(self, rows: Sequence[Row]) -> None:
        """Leaves a step out. The next row begins a new episode."""
        self._prepare(rows)
        self._has_skipped = True

    def _prepare(self, rows: Sequence[Row]) -> bool:
        """Does what the rows' news asks for. Returns whether they can be recorded."""
        recorder = self._recorder
        news = {env: row[2] for env, row in enumerate(rows) if row[2]}
        with launch.reporting_errors():
            for env, each in news.items():
                if each.problem:
                    raise errors.Error(each.problem)
                if each.fields:
                    recorder.set_models({n: v[None] for n, v in each.fields.items()}, [env])
            if self._reader is None:
                # An env whose first step is only a reset has not shown its arrays yet.
                self._forms |= {env: each.form for env, each in news.items() if each.form}
                if len(self._forms) < len(rows):
                    return False
                self._begin(rows, [self._forms[env] for env in range(len(rows))])
            if self._has_skipped:
                self._has_skipped = False
                recorder.restart()
            elif envs := [env for env, each in news.items() if each.was_cut_short]:
                recorder.restart(envs)
            return True
        recorder.close()
        return False

    def _begin(self, rows: Sequence[Row], forms: Sequence[Form]) -> None:
        recorder = self._recorder
        record, *others = {each.record for each in forms}
        if others:
            raise errors.Error("The envs' actions or observations differ in their shapes.")
        reader = _Reader(forms, rows)
        described = recorder.description
        timestep = described.model.opt.timestep
        # The time goes back if MuJoCo resets an env that has diverged.
        substeps = max(round(each.seconds / timestep) for each in forms)
        dt = reader.repeats * (substeps * timestep if substeps > 0 else described.step_seconds)
        obs = (name for name in record.names or () if name.startswith(naming.OFFERED))
        policy_obs = [name.removeprefix(naming.OFFERED) for name in obs]
        recorder.describe(
            dataclasses.replace(
                described,
                dt=dt,
                action_repeat=reader.repeats,
                policy_obs=policy_obs,
            )
        )
        recorder.begin_blocks(rows, reader)
        self._reader = reader


class _Reader:
    """Turns the rows of consecutive steps into channels. The first step decides which there are.

    Attributes:
        repeats: How many of an env's own steps make one row.
    """

    def __init__(self, forms: Sequence[Form], first: Sequence[Row]) -> None:
        self._record = record = forms[0].record
        arrays = np.frombuffer(b"".join([row[0] for row in first]), record)
        self.repeats = int(arrays[REPEATS].max())
        self._keys = list(dict.fromkeys(key for form in forms for key in form.keys))
        self._columns = [[self._keys.index(key) for key in form.keys] for form in forms]
        values = self._numbers([first])
        self._terms = _terms_among(values)
        self._has_rest = False
        if self._terms:
            paid = sum(self._signed(values, arrays["reward"]).values())
            self._has_rest = not _are_close(paid, arrays["reward"]).all()

    def __call__(self, steps: Sequence[Sequence[Row]]) -> dict[str, np.ndarray]:
        rows = list(itertools.chain.from_iterable(steps))
        table = np.frombuffer(b"".join([row[0] for row in rows]), self._record)
        found = {name: table[name] for name in self._record.names or ()}
        found[autoreset.WARNING] = found[autoreset.WARNING][:, ::2]
        # A repeat that has ended early cannot be taken again as a whole step.
        found[naming.STATE_WAS_SET] = found[naming.STATE_WAS_SET] | (
            found.pop(REPEATS) != self.repeats
        )
        values = self._numbers(steps)
        with np.errstate(all="ignore"):
            terms = self._signed(values, found["reward"])
            if self._has_rest:
                terms[_REST] = found["reward"] - sum(terms.values())
        others = {f"metrics/{key}": each for key, each in values.items() if not term_name(key)}
        return found | terms | others

    def _numbers(self, steps: Sequence[Sequence[Row]]) -> dict[str, np.ndarray]:
        """Returns the numbers of `info` by their keys. They are 0 in an env that lacks the key."""
        table = np.zeros((len(self._keys), len(steps), len(self._columns)))
        for env, columns in enumerate(self._columns):
            own = np.frombuffer(b"".join([step[env][1] for step in steps]))
            table[columns, :, env] = own.reshape(len(steps), len(columns)).T
        return {key: values.ravel() for key, values in zip(self._keys, table, strict=True)}

    def _signed(
        self, values: Mapping[str, np.ndarray], reward: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the terms by their channels. A cost is negative, unless the env has added it."""
        terms = {channel: values[key] for channel, key in self._terms.items()}
        if costs := [channel for channel in terms if _COST.search(channel)]:
            are_added = _are_close(sum(terms.values()), reward)
            terms |= {each: np.where(are_added, terms[each], -abs(terms[each])) for each in costs}
        return terms


def _terms_among(first: Mapping[str, np.ndarray]) -> dict[str, str]:
    """Returns the keys of `info` that are terms, by their channels, given their first values.

    Some envs give one term twice, as `reward_linvel` and `forward_reward`.
    """
    preferred = [key for key in first if key.startswith("reward_") and term_name(key)]
    found = {naming.REWARD_TERMS + term_name(key): key for key in preferred}
    for key, values in first.items():
        is_copy = key == "forward_reward" and any((first[k] == values).all() for k in preferred)
        if term_name(key) and not is_copy:
            found.setdefault(naming.REWARD_TERMS + term_name(key), key)
    return found


def _are_close(first: np.ndarray | float, second: np.ndarray) -> np.ndarray:
    """A term may have been computed from an action in single precision."""
    return abs(first - second) <= 1e-5 * (1 + abs(second))
