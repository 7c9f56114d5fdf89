"""Opens the window on a simulation or a history."""

from collections.abc import Iterable, Sequence
from typing import Any

from batchstudio.analysis.checks.registry import Finding
from batchstudio.analysis.history import History
from batchstudio.api.runs import Run
from batchstudio.api.simulation import Simulation
from batchstudio.api.source_factory import SourceFactory
from batchstudio.steppers import launchers as launching
from batchstudio.steppers.breakpoints import Breakpoint
from batchstudio.steppers.launchers import Launcher
from batchstudio.viewer.options import WindowOptions


def view(
    source: Simulation | History | Run,
    *,
    viewer: str = "auto",
    port: int | None = None,
    public: bool = False,
    overlays: Sequence[str] = ("command",),
    plugins: Iterable[Any] = (),
    hot_reload: str = "",
    minimal: bool = False,
    launchers: Iterable[Launcher] = (),
    breakpoints: Breakpoint | Iterable[Breakpoint] = (),
    ghost: Simulation | History | Run | None = None,
    findings: Iterable[Finding] | None = None,
) -> None:
    """Shows a simulation, a history or a run, until the window is closed or Ctrl-C is pressed.

    Args:
        source: A simulation is stepped. A history or a run is only played and scrubbed.
        viewer: `studio` or `lite` for a window, `web` for a browser, or `auto` for the one that
            suits the display.
        port: The web viewer's port. The default is the first free one from 8080.
        public: Opens the web viewer to the network, for those who have its printed address.
        overlays: The overlays that are on at the start, and any `setting=value`.
        plugins: Studio plugins to run beside ours: instances, classes or the paths of files.
        hot_reload: What to reload when its file is saved: `all`, `plugins`, `model` or class names.
        minimal: Shows only the scene, the timeline and the plugins' panels.
        launchers: The launchers that the F key fires, in addition to those in the model.
        breakpoints: Conditions that pause a running source: text such as `reward < -1`, or for a
            simulation a JAX function `fn(channels) -> bool` of one env.
        ghost: A second history to compare with, drawn as a ghost. Both are shown as they are now.
            For a run, it is a second run, whose curves are laid over the first's.
        findings: What the Findings tab lists in place of its own, such as the result of
            `history.explain(against=run)`. The source must then be a recording or a snapshot.
    """
    # Imported here, so that Studio and ImGui are loaded only when a window is opened.
    from batchstudio.viewer.hosts import launch

    factory = SourceFactory(source, ghost, findings)
    launchers = launching.checked(factory.first().store.origin.models.nominal, launchers)
    if isinstance(breakpoints, str) or callable(breakpoints):
        breakpoints = [breakpoints]
    options = WindowOptions(
        viewer=viewer,
        port=port,
        public=public,
        overlays=overlays,
        plugins=plugins,
        hot_reload=hot_reload,
        minimal=minimal,
        launchers=launchers,
        breakpoints=list(breakpoints),
    )
    launch.run(factory, launch.prepare(options))


def plugins(source: Simulation | History, *, overlays: Sequence[str] = ("command",)) -> list[Any]:
    """Returns the plugins that show `source`, for one call of Studio's own launchers.

    They take the place of Studio's `SIM_PLUGINS`, and bring their own model.
    """
    from batchstudio.viewer.hosts import launch

    return launch.for_studios_launchers(SourceFactory(source), overlays)
