"""Chooses where the window opens, and runs it."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

from mujoco.studio import launch_thread, plugin, viewer_handle, viewer_protocol

from batchstudio import errors, overlays
from batchstudio.history.history import History, store_of
from batchstudio.rl.checkpoints import CheckpointPolicy
from batchstudio.steppers.batch import Batch
from batchstudio.steppers.player import Player
from batchstudio.steppers.plugin import Stepper
from batchstudio.viewer import checkpoints, native, opengl, web, window
from batchstudio.viewer.options import VIEWERS, WindowOptions
from batchstudio.viewer.source import Source

_WIDTH, _HEIGHT = 1280, 800


def prepare(options: WindowOptions) -> WindowOptions:
    """Settles `auto`, and refuses what cannot open. It is quick, so it can precede a compile."""
    if options.viewer not in VIEWERS:
        raise errors.unknown("viewer", options.viewer, VIEWERS)
    names = errors.names_among("overlay", options.overlays, overlays.names())
    if options.port is not None:
        errors.whole_number("--port", options.port, 1, 65535)

    viewer, for_web = options.viewer, options.port is not None or options.public
    if viewer == "studio" and for_web:
        raise errors.Error("--port and --public are for the web viewer. Use --viewer web.")
    if viewer == "studio" and not _can_draw():
        raise errors.Error("There is no display with OpenGL to open a window on. Use --viewer web.")
    if viewer == "auto":
        viewer = "web" if for_web or not _can_draw() else "studio"
    if viewer == "web":
        web.check_port(options.port, options.public)
    return dataclasses.replace(options, viewer=viewer, overlays=names)


def own_plugins(history: History, batch: Batch | None, options: WindowOptions) -> list[Any]:
    """Returns the plugins that show a history in Studio's app, and step its batch if it has one."""
    store, names = store_of(history), tuple(options.overlays)
    player = Player(store, batch)
    policy = batch and batch.task.policy
    return [
        *([checkpoints.Switcher(policy)] if isinstance(policy, CheckpointPolicy) else []),
        window.Window(store, batch is not None, names),
        Stepper(player),
        Source(history, player, names),
    ]


def run(
    history: History, batch: Batch | None, options: WindowOptions, plugins: Iterable[Any]
) -> None:
    """Runs a prepared window until it is closed or Ctrl-C is pressed."""
    if options.public:
        warnings.warn(
            "--public opens the viewer to the network, and it has no login: "
            "whoever can reach the port can watch and control the simulation.",
            stacklevel=3,
        )
    try:
        viewer_plugins, sim_plugins = plugin.split_plugins(
            [window.studio_app(), *own_plugins(history, batch, options), *plugins]
        )
    except TypeError as error:
        raise errors.Error(str(error)) from error
    on_web = options.viewer == "web"
    viewer_class = web.WebViewer if on_web else native.viewer_class()
    config = viewer_protocol.ViewerConfig(
        title=f"batchstudio: {store_of(history).origin.task}",
        width=_WIDTH,
        height=_HEIGHT,
        gfx="web" if on_web else native.GFX,
        http_port=options.port or 0,
        private=not options.public,
    )

    def show(endpoint: Any) -> None:
        viewer_protocol.run_viewer_loop(viewer_class(config, endpoint, plugins=viewer_plugins))

    with web.guarded(), launch_thread.launch_thread(show, sim_plugins=sim_plugins) as handle:
        viewer_handle.run_sim_loop(handle)


def _can_draw() -> bool:
    found = opengl.probe()
    return found is not None and bool(found.renderer)
