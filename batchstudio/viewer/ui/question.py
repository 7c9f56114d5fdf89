"""The question that the window asks before an action that loses rows."""

import contextlib
import copy
import enum
import functools
from collections.abc import Callable, Iterator

from mujoco.studio import app, messages

from batchstudio.viewer import studio_internals
from batchstudio.viewer.ui.widgets import Widgets

_POPUP = "batchstudio.question"
_WIDTH_EMS = 24


class Loss(enum.Enum):
    """A way to lose rows. Its value is the question, and the label of the button that agrees."""

    RESET = "Start the whole batch again? Its history will be lost.", "Reset"
    RELOAD = "Load the model? The present history will be lost.", "Load it"
    OPTIONS = "Change this option? All rows but the newest will be lost.", "Change it"
    RESUME = "Step on from the cursor? Every env's rows after it will be lost.", "Resume"
    BRANCH = "Leave this branch? Its rows will be lost, but its settings are kept.", "Leave it"
    COMPARISON = "Leave this comparison? Its rows will be lost.", "Leave it"
    CLIP = "Replace this clip with the trainer's newest rows? It will be lost.", "Replace it"


class LossDialog:
    """A dialog that keeps an action waiting until the user agrees to it.

    No key agrees, so that text which was meant for a field cannot do so.

    Attributes:
        loss: What is being asked about, if anything.
        never_again: Whether the user has ticked the box that ends questions of this kind.
    """

    def __init__(self) -> None:
        self.loss: Loss | None = None
        self.never_again = False
        self._action: Callable[[], None] = lambda: None
        self._always_agreed: set[Loss] = set()

    def ask(self, loss: Loss, action: Callable[[], None]) -> None:
        if loss in self._always_agreed:
            action()
        else:
            self.loss, self._action, self.never_again = loss, action, False

    def answer(self, *, agrees: bool) -> None:
        loss, action = self.loss, self._action
        self.loss, self._action = None, lambda: None
        if agrees and loss is not None:
            if self.never_again:
                self._always_agreed.add(loss)
            action()

    def draw(self, ui: Widgets) -> None:
        imgui = ui.imgui
        if not imgui.IsPopupOpen(_POPUP):
            if self.loss is None:
                return
            imgui.OpenPopup(_POPUP)
        size, flags = imgui.GetIO().DisplaySize, imgui.WindowFlags
        imgui.SetNextWindowPos(imgui.Vec2(size.x / 2, size.y / 3), 0, imgui.Vec2(0.5, 0.5))
        imgui.SetNextWindowSize(imgui.Vec2(_WIDTH_EMS * ui.em, 0))
        plain = int(flags.NoTitleBar) | int(flags.NoResize) | int(flags.NoNav)
        if not imgui.BeginPopupModal(_POPUP, None, plain)[0]:
            return
        if self.loss is not None:
            text, verb = self.loss.value
            ui.text(f"{text} To keep a copy, cancel and press Save.", wrap=True)
            self.never_again = ui.checkbox("again", "Do not ask this again", self.never_again)
            agrees = ui.button(verb, width=7)
            ui.same_line()
            cancels = ui.button("Cancel (Esc)", width=7, is_active=True)
            if agrees or cancels or imgui.IsKeyPressed(imgui.Key.Escape):
                self.answer(agrees=agrees)
        if self.loss is None:
            imgui.CloseCurrentPopup()
        imgui.EndPopup()


def ask_before_losses(studio_app: app.App, ask: Callable[[Loss, Callable[[], None]], None]) -> None:
    """Passes the app's resets, reloads and edits of options to `ask`, which may take them."""
    studio_app.reset_physics = functools.partial(ask, Loss.RESET, studio_app.reset_physics)
    studio_app.reload_model = functools.partial(ask, Loss.RELOAD, studio_app.reload_model)

    @contextlib.contextmanager
    def asking(send_if_changes: studio_internals.EditContext) -> Iterator[None]:
        model, before = studio_app.model, copy.copy(studio_app.model.opt)
        with send_if_changes():
            yield
            if model.opt != before:
                edited, model.opt = copy.copy(model.opt), before

                def edit() -> None:
                    model.opt = edited
                    studio_app.viewer.send_to_sim(messages.MjOptionSnapshot(opt=edited))

                ask(Loss.OPTIONS, edit)

    studio_internals.wrap_edits(studio_app, asking)
