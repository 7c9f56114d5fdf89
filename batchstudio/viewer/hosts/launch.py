"""Chooses the viewer, and runs the window in it."""

import dataclasses
import sys
from collections.abc import Sequence

from mujoco.studio import endpoints, launch_thread, plugin, viewer_handle, viewer_protocol

from batchstudio import errors
from batchstudio.overlays.registry import Choice
from batchstudio.viewer import studio_internals, user_plugins
from batchstudio.viewer.batch_factory import BatchFactory
from batchstudio.viewer.hosts import opengl, web
from batchstudio.viewer.options import WindowOptions
from batchstudio.viewer.sim import breakpoint_plugins
from batchstudio.viewer.sim.loader import Loader
from batchstudio.viewer.studio_internals import web_viewer
from batchstudio.viewer.ui import window

_WIDTH, _HEIGHT = 1280, 800


def prepare(options: WindowOptions) -> WindowOptions:
    """Checks the options, loads the plugins, and chooses the viewer if it is `auto`.

    It needs no batch, so it can refuse a window that cannot open before anything is compiled.
    """
    options.check()
    plugins = user_plugins.load(options.plugins)
    # This comes after loading the plugins, because their files may register overlays.
    choice = Choice.parse(options.overlays)
    hot_reload = user_plugins.reloaded(options.hot_reload, plugins)

    viewer, reason = _chosen(options)
    if viewer == "web":
        web.check_port(options.port, options.public)
    return dataclasses.replace(
        options, viewer=viewer, overlays=choice, plugins=plugins, hot_reload=hot_reload, why=reason
    )


def _chosen(options: WindowOptions) -> tuple[str, str]:
    """Returns the name of the viewer to use, and the reason if the choice was left to us."""
    if options.viewer == "web":
        return "web", ""
    if options.viewer == "auto":
        if options.is_for_web:
            return "web", "--port or --public is given"
        return ("web", opengl.MAIN_THREAD_ONLY) if opengl.is_macos() else suited(opengl.probe())
    if opengl.is_macos():
        raise errors.Error(
            f"--viewer {options.viewer} cannot open here, since {opengl.MAIN_THREAD_ONLY}. "
            "Use --viewer web."
        )
    found = opengl.probe()
    if not (found and found.renderer):
        raise errors.Error("There is no display with OpenGL to open a window on. Use --viewer web.")
    return options.viewer, ""


def suited(found: opengl.OpenGl | None) -> tuple[str, str]:
    """Returns the name of the viewer that suits a display, and the reason."""
    if found is None:
        return "web", "there is no display"
    if not found.renderer:
        return "web", "the display has no OpenGL"
    if found.software:
        return "lite", f"OpenGL here is software: {found.renderer}"
    if found.old:
        return "lite", f"OpenGL {found.version} is too old for Studio"
    return "studio", f"OpenGL here is hardware: {found.renderer}"


def own_plugins(factory: BatchFactory, options: WindowOptions) -> list[plugin.Plugin]:
    """Returns the plugins that show a batch in any of Studio's viewers, with or without its app."""
    return [
        user_plugins.ViewerGuard(),
        window.Window(options, factory.run),
        user_plugins.SimGuard(),
        Loader(factory, options.breakpoints),
    ]


def for_studios_launchers(
    factory: BatchFactory, overlay_names: Sequence[str]
) -> list[plugin.Plugin]:
    """Returns the plugins for a script that opens the window with one of Studio's launchers."""
    # Studio will import its native viewer for that script, so apply the workarounds first.
    studio_internals.native_viewer_class()
    web.guard_servers()
    return own_plugins(factory, WindowOptions(overlays=overlay_names))


def all_plugins(factory: BatchFactory, options: WindowOptions) -> list[plugin.Plugin]:
    with_app = options.viewer != "lite" and not options.minimal
    return [
        *([studio_internals.without_simulation_menu(window.studio_app())] if with_app else []),
        *own_plugins(factory, options),
        *options.plugins,
    ]


def run(factory: BatchFactory, options: WindowOptions) -> None:
    """Runs a prepared window until it is closed or Ctrl-C is pressed."""
    if options.breakpoints:
        breakpoint_plugins.check(factory.first(), options.breakpoints)
    if options.why:
        print(f"Using --viewer {options.viewer}, since {options.why}.", file=sys.stderr, flush=True)
    web.guard_servers()
    viewer_plugins, sim_plugins = plugin.split_plugins(all_plugins(factory, options))
    viewer_class = _viewer_class(options.viewer)
    config = viewer_protocol.ViewerConfig(
        title=f"batchstudio: {factory.title}",
        width=_WIDTH,
        height=_HEIGHT,
        gfx="web" if options.viewer == "web" else studio_internals.NATIVE_GFX,
        http_port=options.port or 0,
        private=not options.public,
    )

    def show(endpoint: endpoints.ViewerEndpoint) -> None:
        viewer_protocol.run_viewer_loop(viewer_class(config, endpoint, plugins=viewer_plugins))

    with (
        user_plugins.reloading(options.hot_reload),
        launch_thread.launch_thread(show, sim_plugins=sim_plugins) as handle,
    ):
        viewer_handle.run_sim_loop(handle)


def _viewer_class(viewer: str) -> type[viewer_protocol.Viewer]:
    if viewer == "lite":
        from batchstudio.viewer.hosts.lite import LiteViewer

        return LiteViewer
    return web_viewer.WebViewer if viewer == "web" else studio_internals.native_viewer_class()
