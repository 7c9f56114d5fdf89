"""Studio's plugin contract on a batch. Several plugins are run straight out of Studio's manual."""

import logging
import pathlib
import re
import sys
import textwrap
import types

import jax
import mujoco
import numpy as np
import pytest
from mujoco.studio import app, messages, plugin, sim_history, step_control, ux
from mujoco.studio.dear_imgui import dear_imgui as imgui
from mujoco.studio.sim import PauseState

import batchstudio as bs
from tests.support.tasks import bare_arm

MANUAL = pathlib.Path(mujoco.__file__).parent / "doc" / "studio" / "python_plugins.rst"


def from_manual(name):
    blocks = re.findall(r"code-block:: python\n((?:\n|   .*\n)+)", MANUAL.read_text())
    (source,) = (block for block in blocks if f"class {name}(" in block)
    module = sys.modules[f"manual_{name}"] = types.ModuleType(f"manual_{name}")
    vars(module).update(imgui=imgui, messages=messages, plugin=plugin)
    exec(textwrap.dedent(source), vars(module))
    return getattr(module, name)


class Pd(plugin.SimPlugin):
    def __init__(self):
        self.seen = []

    @messages.handler
    def before(self, event: messages.PreStepEvent):
        event.data.ctrl[:] = 4 * (0.7 - event.data.qpos) - 0.4 * event.data.qvel

    @messages.handler
    def after(self, event: messages.PostStepEvent):
        self.seen.append((event.data.time, event.data.qpos.copy()))


def test_a_controller_drives_the_selected_env_as_it_drives_c_mujoco(show, arm):
    pd = Pd()
    window = show(arm, [pd])
    window.frame(95)
    model = bare_arm()
    data, stock, expected = mujoco.MjData(model), Pd(), []
    for _ in range(100):
        stock.before(messages.PreStepEvent(model, data))
        mujoco.mj_step(model, data)
        expected.append(data.qpos.copy())
    # The very first event only starts the clock.
    rows = arm.history.read("qpos")[1:]
    assert len(rows) == 99
    np.testing.assert_allclose(rows[:, 0], expected[:99], atol=1e-4)
    np.testing.assert_array_equal([qpos for _, qpos in pd.seen[1:]], rows[:, 0])
    assert rows[:, 0, 0].max() > 0.5
    assert not arm.history.read("ctrl", envs=[1, 2, 3]).any()

    window.controls.select(2)
    window.frame(4)
    assert arm.history.read("ctrl")[-1].any(axis=1).tolist() == [False, False, True, False]


def test_on_a_task_the_policy_owns_ctrl(show, cartpole):
    cartpole.step(20)
    untouched = cartpole.history.read("qpos")
    cartpole.rewind(0)
    window = show(cartpole, [from_manual("CustomSimPlugin")])
    window.until(lambda: window.report.step >= 20)
    np.testing.assert_array_equal(cartpole.history.read("qpos", steps=range(21)), untouched)
    assert window.viewer.data.ctrl.all()


def test_a_plugin_that_consumes_the_step_takes_over_as_in_stock_studio(show, arm):
    def start(window):
        window.handle.dispatch(
            messages.StateEvent(np.array([0.4, -0.2]), mujoco.mjtState.mjSTATE_QPOS)
        )
        window.frame(30)
        return window.viewer.data.qpos.copy()

    class Loads(plugin.SimPlugin):
        @messages.handler
        def on_init(self, _: plugin.SimInitEvent):
            self.handle.set_model(bare_arm())

    custom = from_manual("CustomStepperPlugin")
    custom.kp, custom.kd = 5.0, 0.1
    stock = start(show([app.App(), step_control.StepControl(), Loads(), custom()]))
    window = show(arm, [custom])
    np.testing.assert_array_equal(start(window), stock)
    np.testing.assert_array_equal(window.viewer.batch.view(window.viewer.model).states[0], stock)
    assert arm.history.steps == range(1)
    assert "A plugin steps" in window.app.status


@pytest.mark.parametrize("minimal", [False, True])
def test_the_manuals_panels_and_overlay_show_the_selected_env(show, puck, monkeypatch, minimal):
    class Child(plugin.ViewerPlugin):
        @messages.handler
        def on_gui(self, _: messages.BuildGuiEvent):
            self.submit_hosted_gui("SensorPlot", lambda: imgui.TextUnformatted("in the suite"))

    said, say = set(), imgui.TextUnformatted
    monkeypatch.setattr(imgui, "TextUnformatted", lambda text: (said.add(text), say(text)))
    names = "StatusWindow", "TimerPanel", "VelocityCommandOverlay", "SuiteHost"
    puck.step(30)
    window = show(puck, [*map(from_manual, names), Child], minimal=minimal)
    window.controls.select(4)
    window.pause_at(25)
    window.viewer.hosted_gui("Robot Suite").open = False
    window.frame(3)
    assert {"t = 0.500 s", "t = 0.50 s", "in the suite"} <= said
    theirs, *ours = window.viewer.extra_geoms
    assert theirs.pos == pytest.approx([0.5, 0, 0.6], abs=1e-5)
    assert len(ours) > 40
    assert ("Follow the selected env" in said) != minimal


def test_events_come_in_order_and_true_consumes_them(show, counter):
    heard = []

    class Listens(plugin.SimPlugin):
        @messages.handler(priority=messages.Priority.CRITICAL)
        def on_event(self, event: messages.Event):
            heard.append(type(event).__name__.removesuffix("Event"))
            return isinstance(event, messages.RequestPauseEvent)

    window = show(counter, [Listens])
    start = ["SimInit", "LoadModel", "Model", "PostModel", "PreStep", "Step", "PostStep"]
    assert heard[:10] == [*start, *start[-3:]]
    window.key(imgui.Key.Space)
    assert "RequestPause" in heard
    assert not window.report.paused
    window.handle.close()
    assert heard[-1] == "Exit"
    assert heard.count("Exit") == heard.count("SimInit") == 1


@pytest.mark.slow
def test_plugins_see_the_selected_envs_own_model(show):
    def heavier(model, rng):
        masses = model.body_mass * np.arange(1, 4)[:, None]
        axes = jax.tree.map(lambda _: None, model).replace(body_mass=0)
        return model.replace(body_mass=masses), axes

    window = show(bs.Simulation(bare_arm(), num_envs=3, randomize=heavier))
    window.controls.select(2)
    window.frame(3)
    assert window.viewer.model.body_mass[1] == window.handle.model.body_mass[1] == 1.5


@pytest.mark.parametrize("minimal", [False, True])
def test_an_exception_is_shown_once_and_costs_nothing(show, counter, caplog, minimal):
    class Sim(plugin.SimPlugin):
        @messages.handler
        def on_init(self, _: plugin.SimInitEvent):
            raise KeyError("at the start")

        @messages.handler
        def on_step(self, _: messages.StepEvent):
            raise KeyError("in a step")

    class Viewer(plugin.ViewerPlugin):
        @messages.handler
        def on_gui(self, _: messages.BuildGuiEvent):
            self.submit_hosted_gui("Broken", lambda: (imgui.BeginChild("open"), 1 / 0))
            imgui.Begin("left open")
            raise KeyError("in a window")

    window = show(counter, [Sim, Viewer], minimal=minimal)
    window.until(lambda: window.report.step >= 3)
    logged = [r.getMessage().splitlines()[-1] for r in caplog.records if r.levelno >= logging.ERROR]
    assert logged == [
        *(f"KeyError: '{where}'" for where in ("at the start", "in a step", "in a window")),
        "ZeroDivisionError: division by zero",
    ]
    assert f"failed. See the {'terminal' if minimal else 'console'}." in window.notice
    assert counter.history.read("qpos", 0, range(3)).ravel().tolist() == [0, 1, 2]
    assert minimal or any("in a step" in line for line in ux.get_console_lines())


def test_our_plugins_run_under_studios_own_app_and_scrubber(show, counter):
    counter.step(5)
    window = show([app.App(), *app.SIM_PLUGINS, *bs.plugins(counter)])
    window.handle.dispatch(messages.LoadModelEvent(""))
    window.viewer.send_to_sim(messages.RequestPauseEvent(PauseState.NORMAL_PAUSED))
    window.frame(3)
    newest = counter.history.steps[-1]
    assert window.app.ux_state.history_size == len(counter.history.steps) >= 6
    window.viewer.send_to_sim(sim_history.SimHistorySnapshot(index=-2))
    window.until(lambda: window.viewer.data.qpos[0] == newest - 2)
    assert window.viewer.data.time == 0
