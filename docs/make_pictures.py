"""Makes the docs' pictures. Run it with `xvfb-run -s "-screen 0 1280x800x24"`."""

import os
import pathlib
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import mujoco
import numpy as np
from mujoco.studio import messages, plugin
from PIL import Image, ImageGrab

import batchstudio as bs
from batchstudio.rl.tasks.physics import built_in_model
from batchstudio.viewer.ui.window import Window

HERE = pathlib.Path(__file__).absolute().parent
Wait = Callable[[], object]


def save(picture: Image.Image, name: str) -> None:
    picture.save(HERE / "pictures" / f"{name}.png", optimize=True)


def in_c_mujoco(task: str, ctrl: Any) -> bs.History:
    model = built_in_model(task)
    data, rows = mujoco.MjData(model), []
    data.ctrl = ctrl
    for _ in range(30):
        mujoco.mj_step(model, data, 2)
        rows.append({name: getattr(data, name).copy() for name in ("qpos", "qvel", "act")})
    return bs.from_arrays(model, **{name: [row[name] for row in rows] for name in rows[0]})


def overlays(walk: bs.History) -> None:
    arm, pile = in_c_mujoco("arm", [0.9, 0.6, 0.1, 0.0]), in_c_mujoco("pile", 0)
    steady = walk.rank("qpos", "last", order="highest", component=0)[0].env
    for history, names in {
        walk.snapshot([steady]): (
            "contacts",
            "hide_visuals",
            "collision",
            "instance",
            "trail",
            "ghost",
            "command",
        ),
        arm: ("joints", "tendons"),
        pile: ("props", "island", "semantic"),
    }.items():
        for name in names:
            settings = "trail_bodies=torso+shin_fl", "ghost_seconds=0.8"
            shot: Any = bs.render(
                history, steps=history.steps[-1], overlays=[name, *settings], size=(640, 480)
            )
            save(
                Image.fromarray(np.asarray(shot[0])).resize((320, 240), Image.Resampling.LANCZOS),
                name,
            )


class Photographer(plugin.ViewerPlugin):
    """Walks through the tutorial. Each thing that `_walk` yields is waited for."""

    def __init__(self) -> None:
        self._steps, self._wait = self._walk(), lambda: True

    @messages.handler
    def on_update(self, _: messages.UpdateEvent) -> None:
        if self._wait():
            self._wait = (
                next(self._steps, None) or self.viewer.dispatch(messages.ExitEvent()) or bool
            )

    @property
    def _parts(self) -> Any:
        return next(each for each in self.viewer.plugins.plugins if isinstance(each, Window))._parts

    def _focus(self, panel: str) -> None:
        self.viewer.imgui.SetWindowFocus(self.viewer.hosted_gui(f"batchstudio.{panel}").name)

    def _render(self, name: str) -> Iterator[Wait]:
        yield rest(4)
        yield lambda: not self._panel("findings").query.busy
        yield rest(1)
        save(ImageGrab.grab(), name)

    def _panel(self, name: str) -> Any:
        return self._parts.panels[f"batchstudio.{name}"]

    def _walk(self) -> Iterator[Wait]:
        yield lambda: self._parts and self._panel("batch").heat_map.query.result
        controls, findings = self._parts.controls, self._panel("findings")
        controls.seek(controls.report.step)
        yield rest(3)
        self._focus("findings")
        yield lambda: findings.examined.is_complete and not findings.query.busy
        ended, cause = (each for each in findings.examined.findings if not each.is_left_out)
        findings.click(cause)
        yield from self._render("cause")
        findings.click(ended)
        env, fall = ended.env, ended.step
        yield lambda: controls.report.step == fall
        start = self._panel("debug").form.step_before_end()
        film = []
        for step in [*range(start, fall, 2), *[fall] * 6, *range(fall, start, -5)]:
            controls.jump(env, step)
            yield rest(0.6)
            film.append(ImageGrab.grab().resize((960, 600), Image.Resampling.LANCZOS))
        film = [
            each.quantize(palette=film[0].quantize(), dither=Image.Dither.NONE) for each in film
        ]
        film[0].save(
            HERE / "pictures" / "window.gif",
            save_all=True,
            append_images=film[1:],
            duration=90,
            loop=0,
        )
        controls.jump(env, fall - 5)
        yield from self._render("fall")
        for name in ("doomed", "mended"):
            self._focus("debug")
            debug = self._panel("debug")
            yield lambda debug=debug: debug.causes.in_model
            debug.form.settings.use_others_values = name == "mended"
            debug.form.submit(debug.causes.in_model, start)
            yield (
                lambda: (
                    self._parts
                    and (now := self._parts.controls.report).can_go_back
                    and now.paused
                    and now.step
                )
            )
            self._parts.controls.seek(fall - start - 3)
            yield from self._render(name)
            self._parts.controls.go_back()
            self._parts.controls.workspace.question.answer(agrees=True)
            yield lambda: self._parts and not self._parts.controls.report.can_go_back
            yield rest(2)


def rest(seconds: float) -> Wait:
    until = time.monotonic() + seconds
    return lambda: time.monotonic() > until


(HERE / "pictures").mkdir(exist_ok=True)
os.chdir(HERE.parent)
sim = bs.Simulation("examples/lopsided.py:Task", num_envs=64, randomize=True)
sim.step(100)
overlays(sim.history)
with tempfile.TemporaryDirectory() as os.environ["XDG_CONFIG_HOME"]:
    bs.view(sim, viewer="lite", plugins=[Photographer()])
