"""The window's settings. The command line and `view` both fill them in."""

import dataclasses
from collections.abc import Sequence

VIEWERS = ("auto", "studio", "web")


@dataclasses.dataclass(frozen=True)
class WindowOptions:
    """See `batchstudio.view` for each one."""

    viewer: str = "auto"
    port: int | None = None
    public: bool = False
    overlays: Sequence[str] = ("command",)
