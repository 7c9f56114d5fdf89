"""`GhostStore`, which has a second history's rows as further channels of the first one's."""

import dataclasses

import numpy as np

from batchstudio import errors
from batchstudio.analysis.compare import Pairing
from batchstudio.history import derived, measures, search
from batchstudio.history.measures import Measure
from batchstudio.history.schema import state
from batchstudio.history.schema.channels import DIFFERENCE, GHOST
from batchstudio.history.schema.row import Layout
from batchstudio.history.store import Query, Request, Store, merged


class GhostStore(Store):
    """The rows of `a`. Each of `b`'s channels is also there, and so is `b - a` of the floats.

    The window's ghost and heat map read those as they read any channel. Unpaired envs and steps
    are put side by side in their order. Neither store's rows may change.
    """

    rows_immutable = True

    def __init__(self, pair: Pairing, sides: tuple[str, str]) -> None:
        """Takes the two histories, and their names for the user."""
        a, b = self._a, self._b = pair.a, pair.b
        own, other = a.store.layout.fields, b.store.layout.fields
        shared = [name for name in own if name in other and own[name].shape == other[name].shape]
        if not set(state.POSE) <= set(shared):
            raise errors.Error(
                "The two histories have other joints, so one cannot be drawn as the other's ghost. "
                "`batchstudio compare` still gives their difference."
            )
        floats = [
            n for n in shared if own[n].dtype.kind == "f" and (n == "qpos" or not own[n].shape)
        ]
        # For each added channel: whether it is a difference, and the channel that it is made of.
        self._added = {GHOST + name: (False, name) for name in other}
        self._added |= {DIFFERENCE + name: (True, name) for name in floats}
        fields = own | {new: other[name] for new, (_, name) in self._added.items()}
        count = min(len(a.positions), len(b.positions))
        origin = dataclasses.replace(a.store.origin, has_ghost=True, sides=sides, incident=None)
        super().__init__(origin, Layout(fields), a.envs[:count], a.steps, a.store.place)
        self.resume = a.store.resume

    @property
    def fixed(self) -> bool:
        return True

    @property
    def nbytes(self) -> int:
        return self._a.store.nbytes + self._b.store.nbytes

    def warm(self, *queries: Query | str) -> None:
        if {Query.GRID, Query.ROWS}.intersection(queries):
            for rows in (self._a, self._b):
                rows.store.warm(Query.ROWS)

    def request(self, steps: np.ndarray, envs: np.ndarray, channel: str | None = None) -> Request:
        a, b = self._a, self._b
        if channel is not None and channel not in self._added:
            return a.store.request(steps, a.positions[envs], channel)
        is_difference, name = (False, None) if channel is None else self._added[channel]
        other = b.store.request(steps - a.steps.start + b.steps.start, b.positions[envs], name)
        if channel is not None and not is_difference:
            return other
        join = _difference if is_difference else self._joined
        own = a.store.request(steps, a.positions[envs], name)
        return merged([own, other], lambda both: join(*both))

    def request_resume(self, steps: np.ndarray, envs: np.ndarray) -> Request:
        return self._a.store.request_resume(steps, self._a.positions[envs])

    def ghost_values(self, measure: Measure, steps: range, position: int) -> np.ndarray:
        """Returns a measure of one env's ghost. A derived one is computed with `b`'s own models.

        Raises `Error` if `b` has no such number. Its message is a sentence for a plot's legend.
        """
        b, channel = self._b, measure.channel
        try:
            shape = derived.layout_with(b.store, channel).fields[channel].shape
        except errors.Error:
            raise errors.Error(f"The ghost has no {channel}.") from None
        if measure.component is not None:
            own_shape = derived.layout_with(self, channel).fields[channel].shape
            name = self.origin.component_names(channel, own_shape or (1,))[measure.component]
            names = b.store.origin.component_names(channel, shape or (1,))
            # The other task or model may have the same numbers in another order.
            if name in names:
                measure = measure._replace(component=names.index(name))
            elif shape != own_shape:
                raise errors.Error(f"The ghost's {channel} has no {name}.")
        shifted = np.asarray(steps) - self.steps.start + b.steps.start
        values = search.read(b.store, channel, shifted, b.positions[[position]])
        return measures.of_array(measure, values)[:, 0]

    def _joined(self, own: np.ndarray, other: np.ndarray) -> np.ndarray:
        rows = np.empty(own.shape, self.layout.record)
        for name in self._a.store.layout.fields:
            rows[name] = own[name]
        for new, (is_difference, name) in self._added.items():
            rows[new] = _difference(own[name], other[name]) if is_difference else other[name]
        return rows


def _difference(own: np.ndarray, other: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return (other - own).astype(other.dtype)
