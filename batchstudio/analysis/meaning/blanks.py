"""Finds the numbers of an observation that hold nothing, and what they were meant to hold.

Constants are common and healthy, so a blank alone says nothing. It counts only where the policy
gets a moving quantity nowhere else, and the blank has that quantity's name, or its size and place.
"""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from batchstudio.analysis.meaning import observations, quantities
from batchstudio.analysis.meaning.excerpt import Excerpt, earlier
from batchstudio.analysis.meaning.observations import ObservationTerm
from batchstudio.analysis.meaning.quantities import (
    ACTION,
    ANG_VEL,
    COMMAND,
    GRAVITY,
    JOINT_POS,
    JOINT_VEL,
    LIN_VEL,
)

STILL, NOISE = "still", "noise"

_MAX_STILL_CHANGES = 0.13
_MIN_NOISE_ROWS = 150
_MOTION_LAG = 16
_STACKED_FRAMES = 10
_NAMES = {
    ANG_VEL: r"ang.*vel|gyro|omega",
    GRAVITY: r"grav|(\b|_)up(\b|_|vec)|orient|quat",
    LIN_VEL: r"lin.*vel|(base|root|body)_vel",
    JOINT_VEL: r"vel|rates?\b",
    JOINT_POS: r"(joint|dof|q)_?pos|angle|joints\b|cart_pos",
    ACTION: r"action|last_act",
    COMMAND: r"command|cmd",
}
BY_DESIGN = r"target|goal|ref|desired|default|limit|bias|scale|offset|pad|command|cmd|scan|push"
"""Words in the name of something that may well be constant."""
_OF_A_THING = r"cube|box|ball|obj"
_USUAL_NEIGHBOURS = {
    LIN_VEL: (ANG_VEL,),
    ANG_VEL: (LIN_VEL, GRAVITY),
    JOINT_POS: (JOINT_VEL,),
    JOINT_VEL: (JOINT_POS,),
}
_STANDS_FOR = {"joint_cos": JOINT_POS, "joint_sin": JOINT_POS, "ctrl": ACTION}
_STANDS_FOR |= dict.fromkeys(quantities.ORIENTATIONS, GRAVITY)
_STANDS_FOR |= {f"{each}_world": each for each in (LIN_VEL, ANG_VEL)}


class Segment(NamedTuple):
    """Neighbouring numbers of one channel that are alike, and are of one of the task's terms.

    Attributes:
        channel: Their channel.
        indices: Their positions in it.
        own_name: The task's name for them, or "".
        term: What they hold, if that is known.
        blank: `still` if they hardly ever change, `noise` if they are white noise, or else "".
        values: Their `[steps, envs, numbers]` values.
    """

    channel: str
    indices: range
    own_name: str
    term: ObservationTerm | None
    blank: str
    values: np.ndarray


class Missing(NamedTuple):
    """A quantity that the policy does not get, or the parts of it that it does not get."""

    quantity: str
    parts: list[str]
    values: np.ndarray
    is_partial: bool


class Survey:
    """The segments of some channels, in their order.

    Attributes:
        is_used: The rows that continue an episode, and do not end it.
    """

    def __init__(
        self, rows: Excerpt, channels: Sequence[str], terms: Sequence[ObservationTerm]
    ) -> None:
        self._rows, self._terms = rows, terms
        self._goes_on = rows.is_sound & (earlier(rows.age, -1) > rows.age)
        self.is_used = self._goes_on & (rows.age > 0)
        self.quantities = quantities.of_rows(rows)
        self.segments = [each for name in channels for each in self._segments(name)]

    def changes(self, values: np.ndarray, lag: int = 1, skipped: int = 0) -> np.ndarray:
        """Returns the `[rows, numbers]` changes over some steps, after an episode's first few."""
        return (values - earlier(values, lag))[self._goes_on & (self._rows.age >= lag + skipped)]

    def spread(self, values: np.ndarray, lag: int | None = None) -> float:
        """Returns the standard deviation within an episode, as it shows over some steps."""
        reach = self._rows.reach(_MOTION_LAG)
        # The jolt at the start of an episode is left out, as it is when meanings are fitted.
        skipped = reach // 3
        changes = np.nan_to_num(self.changes(values, lag or max(reach - skipped - 1, 1), skipped))
        return float(np.sqrt(np.square(changes).sum() / max(2 * changes.size, 1)))

    def noise_elsewhere(self, segment: Segment, missing: Missing) -> float:
        """Returns the most noise under which a quantity might be hidden elsewhere."""
        others = (
            each
            for each in self.segments
            if each is not segment and each.blank == NOISE and not each.own_name
        )
        size = len(missing.parts)
        return max((self.spread(e.values, 1) for e in others if len(e.indices) >= size), default=0)

    def meant_for(self, segment: Segment) -> list[Missing]:
        """Returns the quantities that a blank segment should hold, or none if that is not known."""
        missing, size = list(self._missing(segment)), len(segment.indices)
        if name := segment.own_name.lower():
            meant = next((kind for kind, words in _NAMES.items() if re.search(words, name)), None)
            meant = COMMAND if re.search(_NAMES[COMMAND], name) else meant
            if meant != COMMAND and re.search(f"{BY_DESIGN}|{_OF_A_THING}", name):
                return []
            fits = (m for m in missing if not m.is_partial or size % len(m.parts) == 0)
            return [each for each in fits if each.quantity == meant][:1]
        # A command that is always 0 accounts for a blank of its size, so it is tried first.
        missing.sort(key=lambda each: each.quantity != COMMAND or each.values.any())
        # Stacked frames repeat a quantity.
        names = [term.quantity for term in self._terms]
        copies = {1, max(map(names.count, names), default=1)}
        for count in range(1, 4):
            for some in itertools.combinations(missing, count):
                total = sum(len(each.parts) for each in some)
                is_distinct = len({each.quantity for each in some}) == count
                fits = is_distinct and size in {total * each for each in copies}
                if fits and (found := [each for each in some if self._is_likely(segment, each)]):
                    return found
        return []

    def _segments(self, channel: str) -> Iterator[Segment]:
        values, names = self._rows[channel], self._rows.given_names(channel)
        terms = {c.index: t for t in self._terms if t.channel == channel for c in t.components}
        blanks = self._blanks(values)
        leaf, is_group = channel.rpartition("/")[2], observations.is_group(channel)

        def key(index: int) -> tuple[str, ObservationTerm | None, str]:
            name = "" if names[index].isdecimal() else re.sub(r"\.\d+$", "", names[index])
            term = terms.get(index)
            return name if is_group else leaf, term, "" if term else blanks[index]

        for alike, members in itertools.groupby(range(len(names)), key):
            first, *others = members
            indices = range(first, first + 1 + len(others))
            yield Segment(channel, indices, *alike, values[..., indices])

    def _blanks(self, values: np.ndarray) -> list[str]:
        changes = self.changes(values)
        if not len(changes):
            return [""] * values.shape[2]
        is_still = (changes != 0).mean(axis=0) < _MAX_STILL_CHANGES
        is_noise = np.zeros_like(is_still)
        lag = self._rows.reach(_MOTION_LAG) - 1
        if lag > 2 and len(later := self.changes(values, lag)) >= _MIN_NOISE_ROWS:
            # White noise changes as much in one step as in many, and with nothing else.
            ratio = np.square(later).mean(axis=0) / np.square(changes).mean(axis=0)
            # A stack of past frames follows earlier actions, which may be white noise themselves.
            causes = [earlier(self._rows["ctrl"], each) for each in range(_STACKED_FRAMES)]
            causes = np.nan_to_num(self.changes(np.dstack([self._rows["qvel"], *causes])))
            related = np.square(changes.T @ causes) / np.square(changes).sum(axis=0)[:, None]
            related = np.nan_to_num(related / np.square(causes).sum(axis=0)).max(axis=1, initial=0)
            is_noise = np.abs(np.log(ratio)) < 8 / np.sqrt(len(later))
            is_noise &= (changes != 0).all(axis=0)
            is_noise &= related < 40 / len(changes)
        return np.where(is_still, STILL, np.where(is_noise, NOISE, "")).tolist()

    def _missing(self, segment: Segment) -> Iterator[Missing]:
        found: dict[str, set[str]] = {}
        for term in self._terms:
            kind = COMMAND if term.quantity.startswith(COMMAND) else term.quantity
            parts = found.setdefault(_STANDS_FOR.get(kind, kind), set())
            parts.update(each.part for each in term.components)
        beside = {each.term.quantity for each in self._neighbours(segment) if each.term}
        for each in self.quantities:
            if each.name in _NAMES and not each.lag and not each.site:
                lacks = [part not in found.get(each.name, ()) for part in each.parts]
                if each.name not in found or (any(lacks) and each.name in beside):
                    parts = list(itertools.compress(each.parts, lacks))
                    yield Missing(each.name, parts, each.values[..., lacks], each.name in found)

    def _neighbours(self, segment: Segment) -> list[Segment]:
        at = next(index for index, each in enumerate(self.segments) if each is segment)
        return [*self.segments[:at][-1:], *self.segments[at + 1 : at + 2]]

    def _is_likely(self, segment: Segment, missing: Missing) -> bool:
        """Returns whether a segment with no name is more likely a quantity than a constant."""
        values, size = segment.values[self.is_used], len(missing.parts)
        beside = [each.term.quantity for each in self._neighbours(segment) if each.term]
        if segment.blank == STILL and self._is_held(segment, missing):
            return True
        is_empty = (values == 0).all(axis=0).sum() >= size
        if segment.blank == NOISE or is_empty:
            # Many policies go without these by design, and padding or a flag may have their size.
            if missing.quantity == LIN_VEL and not missing.is_partial:
                return ANG_VEL in beside or len(segment.indices) in (6, 9)
            is_input = missing.quantity in (ACTION, COMMAND)
            is_last = segment is self.segments[-1]
            if missing.is_partial:
                return not is_last or (missing.quantity == JOINT_VEL and is_empty)
            if is_input:
                return is_empty and not (missing.quantity == ACTION and is_last and size < 4)
            return is_empty or bool(beside)
        # Other values that last for an episode are most often a goal or a command.
        if missing.quantity == GRAVITY and not missing.is_partial:
            return bool(np.abs(np.linalg.norm(values[:, :3], axis=1) - 1).max() < 0.15)
        if missing.is_partial:
            return missing.quantity == JOINT_POS and beside.count(JOINT_POS) == 2
        has_command = any(term.quantity.startswith(COMMAND) for term in self._terms)
        is_in_place = not set(beside).isdisjoint(_USUAL_NEIGHBOURS.get(missing.quantity, ()))
        return is_in_place and (has_command or missing.quantity == JOINT_POS)

    def _is_held(self, segment: Segment, missing: Missing) -> bool:
        """Returns whether a segment takes a quantity's value whenever it does change."""
        values = segment.values
        is_new = self.is_used & (values != earlier(values, 1)).any(axis=2)
        if is_new.sum() < 20 or values.shape != missing.values.shape:
            return False
        seen, held = (each[is_new] - each[is_new].mean(axis=0) for each in (values, missing.values))
        return bool(abs((seen * held).sum()) > 0.7 * np.linalg.norm(seen) * np.linalg.norm(held))
