"""The window's settings. The command line and `view` both fill them in."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from batchstudio import errors
from batchstudio.base import validation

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

    @property
    def is_for_web(self) -> bool:
        return self.port is not None or self.public

    def check(self) -> None:
        """Refuses what is wrong whatever the display and the plugins are."""
        validation.names_among("viewer", [self.viewer], VIEWERS)
        if self.port is not None:
            validation.whole_number("--port", self.port, 1, 65535)
        if self.viewer in ("studio", "lite") and self.is_for_web:
            raise errors.Error("--port and --public are for the web viewer. Use --viewer web.")
        # This loads NumPy and MuJoCo, which `--help` should not wait for.
        from batchstudio.history import conditions

        for each in self.breakpoints:
            if isinstance(each, str):
                conditions.parse(each, None, None)
