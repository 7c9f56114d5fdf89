"""The drop-downs with which the user picks a channel, and one of its components."""

import concurrent.futures
import functools
import math
from collections.abc import Sequence

from batchstudio import errors
from batchstudio.history import search
from batchstudio.history.derived import colliding_objects, contact_name, contact_objects, shapes
from batchstudio.history.schema import channels
from batchstudio.history.store import Store
from batchstudio.viewer import jobs
from batchstudio.viewer.ui.widgets import Widgets
from batchstudio.viewer.ui.workspace import Picked

CONTACT = "contact force"
NORM = "norm"

_ANYTHING = "anything"


class ChannelPicker:
    """Lets the user pick a channel and a component. `extras` are listed among the channels.

    Attributes:
        channel: The name of the chosen channel, which is recorded or derived.
        component: The index of the chosen component, or None for a scalar or a vector's norm.
    """

    def __init__(
        self,
        store: Store,
        channel: str,
        component: str | int | None = None,
        extras: Sequence[str] = (),
    ) -> None:
        self._store = store
        recorded = {name: field.shape for name, field in store.layout.fields.items()}
        derived = shapes(store)
        self._shapes = recorded | derived
        first = [name for name in recorded if name.partition("/")[0] in ("reward", "metrics")]
        second = [name for name in channels.DERIVED if name in derived]
        if any(map(contact_objects, derived)):
            second.append(CONTACT)
        listed = dict.fromkeys([*first, *extras, *second, *recorded])
        self._offered = [name for name in listed if math.prod(self._shapes.get(name, ()))]
        self._naming: concurrent.futures.Future[list[str]] | None = None
        self._named_at: object = None
        self.choose(channel, component)

    @property
    def is_vector(self) -> bool:
        return bool(self._names)

    @property
    def is_derived(self) -> bool:
        return self.channel not in self._store.layout.fields and channels.is_derived(self.channel)

    @property
    def name(self) -> str:
        return self.channel if self.component is None else self._names[self.component]

    @property
    def picked(self) -> Picked:
        # A name that was inferred may not be known yet in the next history, but its index is.
        return Picked(self.channel, None if self.component is None else self._given[self.component])

    def choose(self, channel: str, component: str | int | None = None) -> None:
        if channel == CONTACT and channel not in self._shapes:
            channel = contact_name(self._objects[0])
        shape = self._shapes.get(channel)
        self._given = self._store.origin.given_names(channel, shape) if shape else []
        self.channel = channel
        self._awaited = component if isinstance(component, str) else None
        self.component = None if isinstance(component, str) else component
        self._pair = contact_objects(channel) if self.is_derived else []
        self._update_names()

    def draw_channel(self, ui: Widgets, key: str, width: float) -> bool:
        """Draws the channel's drop-down, and returns whether the user has just picked one."""
        self._update_names()
        shown = CONTACT if self._pair else self.channel
        if (picked := ui.choice(key, shown, self._offered, width)) is not None:
            self.choose(self._offered[picked])
        return picked is not None

    def draw_component(self, ui: Widgets, key: str, width: float, whole: str = NORM) -> None:
        """Draws the component's drop-down. `whole` is the name for choosing none."""
        shown = whole if self.component is None else self.name
        options = [whole, *self._names]
        if (picked := ui.choice(f"{key}part", shown, options, width)) is not None:
            self.component, self._awaited = picked - 1 if picked else None, None

    def draw_contact_pair(self, ui: Widgets, key: str) -> None:
        """Draws a line with the two bodies or geoms, if a contact force is chosen."""
        if not self._pair:
            return
        (first, *second), objects = self._pair, self._objects
        width = ui.room / ui.em / 2 - 0.25
        if (picked := ui.choice(f"{key}a", first, objects, width)) is not None:
            self.choose(contact_name(objects[picked], *second))
        ui.tip("The body or geom whose normal forces are summed")
        ui.same_line()
        shown = second[0] if second else _ANYTHING
        if (picked := ui.choice(f"{key}b", shown, [_ANYTHING, *objects], width)) is not None:
            self.choose(contact_name(first, *objects[picked - 1 : picked]))
        ui.tip("What it touches")

    def _update_names(self) -> None:
        """Takes the names that an observation has by now, and has any more found meanwhile."""
        store, channel, given = self._store, self.channel, self._given
        inferred, moment = store.origin.inferred, (store.revision, store.steps)
        is_idle = self._naming is None or self._naming.done()
        if is_idle and moment != self._named_at and inferred.are_due(channel, given):
            self._named_at = moment
            self._naming = jobs.start(lambda: inferred.names(channel, given))
        self._names = inferred.known(channel, given)
        for names in (given, self._names):
            if self._awaited in names:
                self.component, self._awaited = names.index(self._awaited), None

    @functools.cached_property
    def _objects(self) -> list[str]:
        return colliding_objects(self._store.origin.models.nominal)


def is_offered(store: Store, picked: Picked) -> bool:
    """Returns whether a store has something that was picked while another was shown."""
    try:
        return search.measure_of(store, *picked).size == 1
    except errors.Error:
        return False
