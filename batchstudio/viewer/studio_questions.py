"""Makes Studio's own buttons and keys ask before they lose a history."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

from mujoco.studio import app, messages

from batchstudio.viewer import studio_internals
from batchstudio.viewer.ui.question import Loss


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
