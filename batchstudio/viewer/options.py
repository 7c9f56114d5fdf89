"""The window's settings. The command line and `view` both fill them in."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from batchstudio.steppers.breakpoints import Breakpoint
    from batchstudio.steppers.launchers import Launcher

VIEWERS = ("auto", "studio", "lite", "web")


@dataclasses.dataclass(frozen=True)
class WindowOptions:
    """The window's settings. `batchstudio.view` describes each one.

    After `launch.prepare`, `overlays` is a `Choice`, and `why` says why `auto` chose the viewer.
    `floating` leaves the panels undocked, so that the benchmark draws all of them at once.
    """

    viewer: str = "auto"
    port: int | None = None
    public: bool = False
    overlays: Any = ("command",)
    plugins: Iterable[Any] = ()
    hot_reload: str = ""
    minimal: bool = False
    launchers: Sequence["Launcher"] = ()
    breakpoints: Sequence["Breakpoint"] = ()
    why: str = ""
    floating: bool = False
