"""The two drop-downs with which the user picks a channel, and one of its components."""

import math
from collections.abc import Sequence

from batchstudio.history.store import Store
from batchstudio.viewer.ui.widgets import Widgets

_NORM = "norm"
_MAX_COMPONENTS = 512


class ChannelPicker:
    """Lets the user pick a channel and a component. `extras` are listed among the channels.

    Attributes:
        channel: The name of the chosen channel.
        component: The index of the chosen component, or None for a scalar or a vector's norm.
    """

    def __init__(self, store: Store, channel: str, extras: Sequence[str] = ()) -> None:
        self._store = store
        channels = [name for name, field in store.layout.fields.items() if math.prod(field.shape)]
        first = [name for name in channels if name.partition("/")[0] in ("reward", "metrics")]
        self._offered = [*dict.fromkeys([*first, *extras, *channels])]
        self.choose(channel)

    @property
    def is_vector(self) -> bool:
        return bool(self._names)

    @property
    def name(self) -> str:
        return self.channel if self.component is None else self._names[self.component + 1]

    def choose(self, channel: str, component: int | None = None) -> None:
        self.channel, self.component = channel, component
        field = self._store.layout.fields.get(channel)
        namer = self._store.origin.component_names
        names = namer(channel, field.shape) if field and field.shape else []
        # The norm is listed first, so component `i` is at index `i + 1`.
        self._names = [_NORM, *names[:_MAX_COMPONENTS]] if names else []

    def draw_channel(self, ui: Widgets, key: str, width: float) -> bool:
        """Draws the channel's drop-down, and returns whether the user has just picked one."""
        if (picked := ui.choice(key, self.channel, self._offered, width)) is not None:
            self.choose(self._offered[picked])
        return picked is not None

    def draw_component(self, ui: Widgets, key: str, width: float) -> None:
        shown = _NORM if self.component is None else self.name
        if (picked := ui.choice(f"{key}part", shown, self._names, width)) is not None:
            self.component = picked - 1 if picked else None
