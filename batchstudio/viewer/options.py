"""The window's settings. The command line and `view` both fill them in."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

VIEWERS = ("auto", "studio", "lite", "web")


@dataclasses.dataclass(frozen=True)
class WindowOptions:
    """See `batchstudio.view` for each one.

    Once prepared, `overlays` is a `Choice`, and `why` the reason for the viewer that `auto` chose.
    """

    viewer: str = "auto"
    port: int | None = None
    public: bool = False
    overlays: Any = ("command",)
    plugins: Iterable[Any] = ()
    hot_reload: str = ""
    minimal: bool = False
    launchers: Sequence[Any] = ()
    breakpoints: Sequence[Any] = ()
    why: str = ""
