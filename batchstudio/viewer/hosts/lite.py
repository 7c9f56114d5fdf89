"""The lite window: a Studio `Viewer` on glfw, imgui-bundle and MuJoCo's classic renderer."""

import contextlib
import functools
import pathlib
import re
import tempfile
import time
from collections.abc import Callable
from typing import Any, SupportsInt

import glfw
import mujoco
from imgui_bundle import imgui
from mujoco import studio
from mujoco.studio import endpoints, messages, plugin, ux, viewer_protocol
from mujoco.studio.dear_imgui import dear_imgui
from mujoco.studio.implot import implot

from batchstudio import errors
from batchstudio.rendering import geoms
from batchstudio.viewer import studio_internals, user_plugins
from batchstudio.viewer.hosts import opengl
from batchstudio.viewer.scene.grid import ClassicRenderer
from batchstudio.viewer.ui import docking, widgets

_FONTS = pathlib.Path(studio.__file__).parent / "assets"
_FONT_PIXELS = 16.0
_FRAME_SECONDS = 1 / 60
_NEEDS_STUDIO = (
    "This panel needs Studio: it draws with Studio's ImGui. Start with --viewer studio or "
    "--viewer web to see it. The plugin runs, and its overlays show."
)

_STUDIOS_BEGIN = dear_imgui.Begin
# ImGui saves window settings in the working folder, and the binding cannot turn that off.
_UNSAVED = int(dear_imgui.WindowFlags.NoSavedSettings)


class LiteViewer(viewer_protocol.Viewer):
    """A Studio `Viewer` that needs only OpenGL 2.1.

    Attributes:
        imgui: The ImGui binding that batchstudio's panels draw with.
        is_software: Whether OpenGL runs in software, so that the renderer casts no shadows.
        overlay_records: The overlays' geoms as one array, so that they need not pass through
            `extra_geoms` one by one.
    """

    def __init__(
        self,
        config: viewer_protocol.ViewerConfig,
        endpoint: endpoints.ViewerEndpoint,
        *,
        plugins: list[plugin.ViewerPlugin],
    ) -> None:
        super().__init__(config, endpoint, plugins=plugins)
        self.imgui = _Binding()
        self.overlay_records = geoms.copied([])
        self.is_software = (opengl.probe() or opengl.OpenGl()).software
        self._window = _open(config, self.is_software)
        self._context = imgui.create_context()
        self._dropped: list[str] = []
        self._scale = 0.0
        self._began = time.monotonic()
        self._renderer: ClassicRenderer | None = None
        _configure(imgui.get_io())
        _connect_input(self._window, self._dropped)
        # Despite its name it runs on OpenGL 2.1. The `opengl2` backend fails to upload its font.
        imgui.backends.opengl3_init("#version 120")
        self._hidden_imgui = _HiddenImGui()
        try:
            self.dispatch(viewer_protocol.ViewerInitEvent(viewer=self))
        except BaseException:
            self.close()
            raise

    def prepare_next_frame(self) -> bool:
        time.sleep(max(self._began + _FRAME_SECONDS - time.monotonic(), 0))
        glfw.poll_events()
        if glfw.window_should_close(self._window):
            self.dispatch(messages.ExitEvent())
        width, height = glfw.get_window_size(self._window)
        seconds, self._began = time.monotonic() - self._began, time.monotonic()
        if not (self.is_running() and width and height):
            return False
        pixel_ratio = glfw.get_framebuffer_size(self._window)[0] / width
        self._rescale(glfw.get_window_content_scale(self._window)[0] / pixel_ratio)
        io = imgui.get_io()
        io.display_size, io.delta_time = imgui.ImVec2(width, height), seconds
        io.display_framebuffer_scale = imgui.ImVec2(pixel_ratio, pixel_ratio)
        imgui.backends.opengl3_new_frame()
        imgui.new_frame()
        self._hidden_imgui.begin_frame(width, height)
        return True

    def sync(self) -> None:
        if self._renderer is None or self._renderer.model is not self.model:
            if self._renderer is not None:
                self._renderer.close()
            self._renderer = ClassicRenderer(self.model, is_software=self.is_software)
        self._renderer.update(
            self.data,
            self.camera,
            self.vis_options,
            self.perturb,
            self.batch.view(self.model),
            [geoms.copied(self.extra_geoms), self.overlay_records],
        )
        self._renderer.draw(mujoco.MjrRect(0, 0, *glfw.get_framebuffer_size(self._window)))
        self._hidden_imgui.end_frame()
        imgui.render()
        imgui.backends.opengl3_render_draw_data(imgui.get_draw_data())
        glfw.swap_buffers(self._window)

    def close(self) -> None:
        try:
            super().close()
        finally:
            self._hidden_imgui.close()
            if self._renderer is not None:
                self._renderer.close()
            imgui.backends.opengl3_shutdown()
            imgui.destroy_context(self._context)
            glfw.terminate()

    def get_drop_file(self) -> str:
        return self._dropped.pop(0) if self._dropped else ""

    def upload_image(self, tex_id: int, img: str | bytes, width: int, height: int, bpp: int) -> int:
        return opengl.upload_texture(
            tex_id, img.encode("latin-1") if isinstance(img, str) else img, width, height, bpp
        )

    def submit_hosted_gui(
        self, name: str, build_gui: Callable[[], None], **settings: Any
    ) -> messages.HostedGui:
        def build_or_explain() -> None:
            if self._hidden_imgui.draws(build_gui):
                self._explain()

        from_user = user_plugins.is_users(settings.get("owner"))
        return super().submit_hosted_gui(
            name, build_or_explain if from_user else build_gui, **settings
        )

    @messages.handler(priority=messages.Priority.LOWEST - 1)
    def _on_build_gui(self, _: messages.BuildGuiEvent) -> None:
        """Shows a placeholder panel for each window that a plugin opened in Studio's ImGui."""
        for title in dict.fromkeys(self._hidden_imgui.titles):
            self.submit_hosted_gui(
                title if title.split("##")[0] else f"Plugin{title}", self._explain
            )

    def _explain(self) -> None:
        widgets.Widgets(self.imgui).note(_NEEDS_STUDIO)

    def _rescale(self, scale: float) -> None:
        """Follows the monitor's scale, which changes when the window is moved to another."""
        if scale != self._scale:
            style = imgui.get_style()
            style.scale_all_sizes(scale / (self._scale or 1.0))
            style.font_scale_dpi = self._scale = scale


def _open(config: viewer_protocol.ViewerConfig, software: bool) -> "glfw._GLFWwindowPointerT":
    """Opens the glfw window, and makes its OpenGL context current."""
    # Errors come from glfw's callback. Catching its warnings instead would also catch the
    # warnings of the thread that loads the task.
    glfw_errors: list[Any] = []
    before: Any = glfw.set_error_callback(lambda _, text: glfw_errors.append(text))
    glfw.init()
    glfw.window_hint(glfw.SCALE_TO_MONITOR, True)
    glfw.window_hint(glfw.SAMPLES, 0 if software else 4)
    window = glfw.create_window(config.width, config.height, config.title, None, None)
    glfw.set_error_callback(before)
    if not window:
        cause = glfw_errors[0].decode(errors="replace")
        raise errors.Error(f"The window could not be opened: {cause}. Use --viewer web.")
    glfw.make_context_current(window)
    glfw.swap_interval(0 if software else 1)
    return window


def _configure(io: imgui.IO) -> None:
    io.config_flags |= imgui.ConfigFlags_.docking_enable.value
    # A plugin's panel that fails leaves its window open, and ImGui then closes it quietly.
    io.config_error_recovery_enable_assert = io.config_error_recovery_enable_tooltip = False
    io.config_error_recovery_enable_debug_log = True
    io.set_ini_filename(docking.layout_path("lite"))
    icons = imgui.ImFontConfig()
    icons.merge_mode = True
    io.fonts.add_font_from_file_ttf(
        str(_FONTS / "AtkinsonHyperlegibleNext[wght].ttf"), _FONT_PIXELS
    )
    io.fonts.add_font_from_file_ttf(str(_FONTS / "fontawesome-webfont.ttf"), 13.0, icons)

    style = imgui.get_style()
    imgui.style_colors_dark()
    style.frame_rounding = style.grab_rounding = style.popup_rounding = style.tab_rounding = 4.0
    style.frame_padding, style.item_spacing = imgui.ImVec2(6, 3), imgui.ImVec2(6, 5)
    style.window_menu_button_position = imgui.Dir.none
    style.docking_node_has_close_button = False
    for grey, names in (
        (0.13, ("window_bg", "popup_bg", "tab_selected", "tab_dimmed_selected")),
        (0.09, ("menu_bar_bg", "title_bg", "title_bg_active", "tab", "tab_dimmed")),
        (0.22, ("frame_bg", "button")),
    ):
        for name in names:
            colour = imgui.ImVec4(grey, grey + 0.01, grey + 0.03, 1.0)
            style.set_color_(getattr(imgui.Col_, name).value, colour)


@functools.cache
def _snake_case(name: str) -> str:
    if re.fullmatch(r"N\d", name):
        return f"_{name[1]}"
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()


class _CamelCaseProxy:
    """Wraps an object so that reading `SomeName` gives its `some_name`."""

    def __init__(self, target: Any) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, _snake_case(name))


class _Binding:
    """imgui-bundle, with the interface of Studio's ImGui binding.

    Names that differ only in their case are looked up on first use. The methods below cover the
    other differences.
    """

    Vec2 = imgui.ImVec2

    def __getattr__(self, name: str) -> Any:
        enum = getattr(imgui, f"{name}_", None) or getattr(imgui, name, None)
        if enum:
            found = _CamelCaseProxy(enum)
        else:
            found = getattr(imgui.internal if "DockBuilder" in name else imgui, _snake_case(name))
        setattr(self, name, found)
        return found

    def GetIO(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_io())

    def GetStyle(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_style())

    def GetWindowDrawList(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_window_draw_list())

    def GetBackgroundDrawList(self) -> _CamelCaseProxy:
        return _CamelCaseProxy(imgui.get_background_draw_list())

    def Image(self, texture: int, size: imgui.ImVec2) -> None:
        imgui.image(imgui.ImTextureRef(texture), size)

    def Selectable(self, label: str, selected: bool) -> bool:
        return imgui.selectable(label, selected)[0]

    def MenuItem(self, label: str, shortcut: str, selected: bool) -> bool:
        return imgui.menu_item(label, shortcut, selected)[0]

    def DockBuilderSplitNode(
        self, node: int, direction: imgui.Dir, share: float
    ) -> tuple[int, int]:
        """Splits a dock, and returns the ids of the part in that direction and of the rest."""
        return imgui.internal.dock_builder_split_node_py(node, direction, share)[1:]


# ImGui's names that are not simply glfw's in lower case.
_KEY_NAMES = {
    **{name: f"{name}_arrow" for name in ("left", "right", "up", "down")},
    **{f"{side}_control": f"{side}_ctrl" for side in ("left", "right")},
    **{digit: f"_{digit}" for digit in "0123456789"},
    **{f"kp_{digit}": f"keypad{digit}" for digit in "0123456789"},
    "kp_enter": "keypad_enter",
}


def _imgui_name(glfw_name: str) -> str:
    name = glfw_name.removeprefix("KEY_").lower()
    return _KEY_NAMES.get(name, name)


# ImGui's key for each of glfw's key codes.
_KEYS = {
    code: getattr(imgui.Key, _imgui_name(name))
    for name, code in vars(glfw).items()
    if name.startswith("KEY_") and hasattr(imgui.Key, _imgui_name(name))
}
_MODIFIERS = {
    imgui.Key.mod_ctrl: {glfw.KEY_LEFT_CONTROL, glfw.KEY_RIGHT_CONTROL},
    imgui.Key.mod_shift: {glfw.KEY_LEFT_SHIFT, glfw.KEY_RIGHT_SHIFT},
    imgui.Key.mod_alt: {glfw.KEY_LEFT_ALT, glfw.KEY_RIGHT_ALT},
}
_LETTER_CODES = {chr(code).lower(): code for code in range(glfw.KEY_A, glfw.KEY_Z + 1)}


def _connect_input(window: "glfw._GLFWwindowPointerT", dropped: list[str]) -> None:
    """Sends a window's events to the current ImGui context, and its dropped files to a list.

    imgui-bundle's own glfw backend cannot be used, because it is linked to a different copy of glfw
    from the one that MuJoCo loads.
    """
    io = imgui.get_io()
    down: set[int] = set()

    def on_key(_: object, code: int, scancode: int, action: int, __: int) -> None:
        # glfw names a key by its place on a US keyboard, but the help names the letter on it.
        code = _LETTER_CODES.get(glfw.get_key_name(code, scancode) or "", code)
        if action == glfw.RELEASE:
            down.discard(code)
        else:
            down.add(code)
        for modifier, codes in _MODIFIERS.items():
            io.add_key_event(modifier, bool(codes & down))
        if code in _KEYS:
            io.add_key_event(_KEYS[code], code in down)

    def on_button(_: object, button: int, action: int, __: int) -> None:
        if button < 3:
            io.add_mouse_button_event(button, action == glfw.PRESS)

    glfw.set_key_callback(window, on_key)
    glfw.set_mouse_button_callback(window, on_button)
    glfw.set_char_callback(window, lambda _, code: io.add_input_character(code))
    glfw.set_cursor_pos_callback(window, lambda _, x, y: io.add_mouse_pos_event(x, y))
    glfw.set_scroll_callback(window, lambda _, x, y: io.add_mouse_wheel_event(x, y))
    on_drop: Any = lambda _, paths: dropped.extend(paths)  # noqa: E731
    glfw.set_drop_callback(window, on_drop)


@functools.cache
def _hidden_contexts() -> tuple[Any, Any]:
    """Returns the contexts of Studio's ImGui and ImPlot.

    They last as long as the process, because destroying them saves the settings.
    """
    context = dear_imgui.CreateContext()
    dear_imgui.SetCurrentContext(context)
    implot.set_imgui_context(context)
    io = dear_imgui.GetIO()
    io.ConfigFlags |= int(dear_imgui.ConfigFlags.DockingEnable)
    io.BackendFlags |= int(dear_imgui.BackendFlags.RendererHasTextures)
    io.DisplaySize = dear_imgui.Vec2(1, 1)
    # ImGui saves its own implicit window once, after five seconds' worth of frames.
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for _ in range(round(6 / io.DeltaTime)):
            dear_imgui.NewFrame()
            dear_imgui.Render()
    return context, implot.CreateContext()


class _HiddenImGui:
    """Runs frames of Studio's ImGui that are never drawn, so that any plugin runs here.

    Attributes:
        titles: The titles of the windows that plugins have opened in this frame.
    """

    def __init__(self) -> None:
        context, plots = _hidden_contexts()
        dear_imgui.SetCurrentContext(context)
        for module in (ux, implot):
            module.set_imgui_context(context)
            module.set_implot_context(plots)
        self.titles: list[str] = []
        self._in_frame = False
        self._patch = contextlib.ExitStack()
        self._patch.enter_context(studio_internals.replaced_imgui_begin(self._begin))

    def begin_frame(self, width: float, height: float) -> None:
        dear_imgui.GetIO().DisplaySize = dear_imgui.Vec2(width, height)
        self.titles = []
        self._in_frame = True
        dear_imgui.NewFrame()

    def end_frame(self) -> None:
        if self._in_frame:
            self._in_frame = False
            ux.unwind_imgui_frame()
            dear_imgui.Render()

    def draws(self, build: Callable[[], None]) -> bool:
        """Builds a hosted panel, and returns whether it has put anything into Studio's ImGui."""
        _STUDIOS_BEGIN("hosted", None, _UNSAVED)
        before = dear_imgui.GetCursorPosY()
        build()
        moved = dear_imgui.GetCursorPosY() != before
        dear_imgui.End()
        return moved

    def close(self) -> None:
        self.end_frame()
        self._patch.close()

    def _begin(
        self, name: str, p_open: bool | None = None, flags: SupportsInt = 0
    ) -> tuple[bool, bool | None]:
        self.titles.append(name)
        return _STUDIOS_BEGIN(name, p_open, int(flags) | _UNSAVED)
