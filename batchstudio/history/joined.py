"""Stores that each hold some of a batch's envs, as one: its devices, or its hosts' recordings."""

from collections.abc import Callable, Sequence

import numpy as np

from batchstudio.history.query import measures
from batchstudio.history.store import Origin, Query, Request, Store, merged


class JoinedStore(Store):
    """A read goes only to the parts that hold it, and a ranking takes only their candidates.

    Attributes:
        parts: In the order of their envs. They have the same layout.
    """

    def __init__(self, origin: Origin, parts: Sequence[Store], steps: range, place: str) -> None:
        env_ids = np.concatenate([part.env_ids for part in parts])
        super().__init__(origin, parts[0].layout, env_ids, steps, place)
        self.parts = parts
        self._starts = np.cumsum([0, *(len(part.env_ids) for part in parts[:-1])])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts)

    def warm(self, *queries: Query | str) -> None:
        for part in self.parts:
            part.warm(*queries)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        return self._split(envs, lambda part, own: part.request(steps, own, channel))

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return self._split(envs, lambda part, own: part.request_resume(steps, own))

    def rank(
        self, measure: measures.Measure, steps: np.ndarray, reduce: str, count: int, highest: bool
    ) -> Request:
        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.concatenate(found)
            joined["position"] += np.repeat(self._starts, list(map(len, found)))
            return measures.first(joined, count, highest)

        asked = [part.rank(measure, steps, reduce, count, highest) for part in self.parts]
        return merged(asked, merge)

    def bands(
        self, measure: measures.Measure, steps: np.ndarray, percents: Sequence[float]
    ) -> Request:
        if len(self.parts) == 1:
            return self.parts[0].bands(measure, steps, percents)
        if self.settled:
            return super().bands(measure, steps, percents)
        # Percentiles cannot be merged, so each device gives one number for each env and step.
        return merged(
            [part.values(measure, steps) for part in self.parts],
            lambda found: measures.percentiles(np.hstack(found, dtype=float), percents),
        )

    def _split(self, envs: np.ndarray, ask: Callable[[Store, np.ndarray], Request]) -> Request:
        if len(self.parts) == 1 or not len(envs):
            return ask(self.parts[0], envs)
        homes = np.searchsorted(self._starts, envs, "right") - 1
        wanted = np.unique(homes).tolist()

        def merge(found: list[np.ndarray]) -> np.ndarray:
            joined = np.empty((len(found[0]), len(envs), *found[0].shape[2:]), found[0].dtype)
            for home, piece in zip(wanted, found, strict=True):
                joined[:, homes == home] = piece
            return joined

        return merged(
            [ask(self.parts[h], envs[homes == h] - self._starts[h]) for h in wanted], merge
        )
