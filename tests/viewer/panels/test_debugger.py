"""The debugger's panels, and a trainer in the window."""

import threading
import time

import jax
import numpy as np
import pytest
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.link.trainer_controls import Mode
from batchstudio.viewer.panels import heat_map, plot_curves
from batchstudio.viewer.ui.workspace import Picked, Ranking
from tests.support import trainers


def settled(window, query):
    """Returns an answer that was asked for after this call."""
    window.until(lambda: not query.busy)
    query.result = query._key = None
    window.until(lambda: query.result is not None or query.problem)
    return query.result


@pytest.fixture
def played():
    random = np.random.default_rng(0)
    qpos, reward, done = np.zeros((40, 50, 1)), random.random((40, 50)), np.zeros((40, 50), bool)
    qpos[30:, 44], reward[12, 31], done[[5, 20], 31] = np.nan, -3, True
    terms = {"reward": {"up": reward / 2, "calm": -reward}}
    return bs.from_arrays(trainers.MODEL, qpos=qpos, reward=reward, done=done, metrics=terms)


def test_the_heat_map_has_each_envs_colour_and_fills_the_grid(show, played):
    window = show(played)
    window.pause_at(35)
    window.until(lambda: window.report.health_report.health.any())
    panel = window.open_panel("batch").heat_map
    panel.choose(Ranking(Picked("reward"), "min", False, False))
    survey, lowest = settled(window, panel.query), played.read("reward").min(axis=0)
    side = survey.pixels.shape[1] / survey.columns
    cells = [
        survey.pixels[
            int((e // survey.columns + 0.5) * side), int((e % survey.columns + 0.5) * side)
        ]
        for e in range(50)
    ]
    assert tuple(cells[44]) == heat_map.UNHEALTHY
    assert (tuple(cells[31]), tuple(cells[lowest.argmax()])) == ((68, 1, 84), (253, 231, 37))
    np.testing.assert_array_equal(survey.values, lowest)
    for which, envs in [("worst", lowest.argsort()[:9]), ("best", lowest.argsort()[:-10:-1])]:
        panel.fill(which)
        window.until(lambda envs=envs: list(window.report.cells) == envs.tolist())
        assert window.controls.selected == envs[0]


def test_a_map_of_65536_envs_has_a_pixel_for_each(show):
    reward = np.zeros((1, 65536))
    reward[0, 40000] = 1
    window = show(bs.from_arrays(trainers.MODEL, qpos=np.zeros((1, 65536, 1)), reward=reward))
    panel = window.open_panel("batch").heat_map
    survey = settled(window, panel.query)
    assert survey.pixels.shape[1] == survey.columns and survey.pixels[..., 0].size >= 65536
    assert np.argwhere((survey.pixels != survey.pixels[0, 0]).any(axis=2))[0].tolist() == list(
        divmod(40000, survey.columns)
    )


def test_the_worst_go_to_a_fall_whose_start_is_still_in_the_history(show):
    done = np.zeros((200, 3), bool)
    done[[12, 45, 80, 115], 0] = done[12, 1] = True
    rows = {"qpos": np.zeros((200, 3, 1)), "reward": 1.0 - done, "done": done}
    whole = bs.from_arrays(trainers.MODEL, dt=0.02, **rows)
    for history, step in ((whole, 12), (whole.snapshot(steps=range(10, 200)), 80)):
        window = show(history)
        survey = settled(window, window.open_panel("batch").heat_map.query)
        assert [line[:2] for line in survey.listed[:2]] == [(0, step), (1, 12)]


def test_plots_follow_the_selected_env_and_keys_jump_between_marks(show, played):
    window = show(played)
    window.controls.jump(31, 12)
    window.until(lambda: window.report.step == 12 and window.report.health_report.position == 31)
    panel, reward = window.open_panel("plots"), played.read("reward")
    own, terms, _ = settled(window, panel.query).values()
    np.testing.assert_array_equal(own.series[0].values, reward[:, 31])
    np.testing.assert_allclose(own.bands, np.percentile(reward, [5, 50, 95], axis=1).T)
    assert panel.plots[1].picker.channel == plot_curves.TERMS
    assert [(each.name, each.values[12]) for each in terms.series] == [("calm", 3), ("up", -1.5)]
    for key, step in [("Period", 20), ("Comma", 5)]:
        window.key(getattr(imgui.Key, key))
        window.until(lambda step=step: window.report.step == step)


def test_live_plots_keep_up_with_a_ring_that_wraps(show, cartpole):
    window = show(cartpole)
    panel = window.open_panel("plots")
    plot = panel.add("qpos", 1)
    window.until(lambda: window.report.step > 130)
    window.pause_at(window.report.step)
    curves = settled(window, panel.query)[plot]
    lean = cartpole.history.read("qpos", steps=curves.steps)[..., 1]
    assert curves.series[0].name == cartpole.history.frame(0).model.joint(1).name
    np.testing.assert_allclose(curves.bands, np.percentile(lean, [5, 50, 95], axis=1).T, atol=1e-6)


def test_a_breakpoint_lands_on_its_env_and_step_and_bad_text_stops_nothing(show, cartpole):
    cartpole.step(100)
    met = (cartpole.history.read("qpos")[..., 1] < -0.15) & (
        cartpole.history.read("episode_step") > 20
    )
    step, env = np.argwhere(met)[0]
    cartpole.batch.reset()
    window = show(cartpole, breakpoints=["qpos[1] < -0.15 and episode_step > 20"])
    window.controls.set_speed(np.inf)
    window.until(
        lambda: (
            window.report.paused and (window.controls.selected, window.report.step) == (env, step)
        )
    )
    assert window.notice.startswith(f"Env {env} met qpos[1]")

    form = window.controls.breakpoints
    form.remove(form.set[0])
    window.controls.toggle_pause()
    assert not form.add("rewad < 1")
    assert form.problem == "At rewad < 1: Unknown channel 'rewad'. Did you mean 'reward'?"
    window.open_panel("debug")
    window.until(lambda: window.report.step > 200)


def test_a_branch_that_cannot_be_made_says_why_beside_the_form(show, counter):
    window = show(counter)
    form = window.open_panel("debug").form
    form.settings.options = "gravty = 0 0 1"
    form.submit([])
    window.until(lambda: window.controls.branch_problem)
    assert "Did you mean 'gravity'" in window.controls.branch_problem


def test_a_branch_that_runs_out_of_memory_leaves_the_batch_running(show, counter, monkeypatch):
    def allocate(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    window = show(counter)
    monkeypatch.setattr("batchstudio.steppers.batch.Batch.start_from", allocate)
    window.open_panel("debug").form.submit([])
    window.until(lambda: window.controls.branch_problem)
    assert "not enough free memory" in window.controls.branch_problem
    window.step_on(3)
    assert window.report.store is counter.batch.store


@pytest.fixture
def trainer():
    """Name it before `show`, so that a window that has paused it is closed first."""
    probe, stop = bs.Probe(trainers.MODEL, "shown", history=3.0, dt=0.1), threading.Event()

    def train():
        for step in range(10**9):
            data, channels = trainers.row(step, np.arange(40))
            probe.record(data, **channels)
            if stop.wait(0.002):
                return probe.close()

    (thread := threading.Thread(target=train)).start()
    yield stop, bs.open("shown")
    stop.set()
    thread.join()


def shows_the_truth(window):
    report = window.report
    wanted = trainers.position(np.array(report.step), np.array(list(report.cells)))
    return np.array_equal([cell.channels["qpos"][0] for cell in report.cells.values()], wanted)


def test_a_ranking_that_no_clip_brings_before_hold_is_of_the_clips_envs(trainer, show, monkeypatch):
    window = show(bs.open("shown"))
    controls, heat = window.controls, window.open_panel("batch").heat_map
    assert len(settled(window, heat.query).ranked) == 40
    monkeypatch.setattr(controls.trainer, "fetch_soon", lambda: None)
    monkeypatch.setattr(controls.store, "ordered_queries", list)
    heat.choose(heat.ranking._replace(reduce="sum"))
    window.until(lambda: heat.query.result is None)
    monkeypatch.setattr(controls.store, "restore_drawn_clip", lambda: False)
    controls.follow_trainer(Mode.HOLD)
    window.until(lambda: heat.query.result is not None)
    assert sorted(heat.query.result.ranked["position"]) == controls.readable.tolist()


def test_a_trainer_is_watched_held_paused_and_outlived(trainer, show, tmp_path):
    stop, history = trainer
    window = show(bs.open("shown"))
    controls = window.controls
    controls.set_speed(4.0)
    first = window.report.steps
    window.until(lambda: window.report.steps.start > first.stop and shows_the_truth(window))
    assert settled(window, window.open_panel("batch").heat_map.query).ranked["position"][0] == 39

    controls.follow_trainer(Mode.HOLD)
    window.until(lambda: window.report.paused)
    held = window.report.steps
    window.until(lambda: history.steps.start > held.stop + 100)
    controls.jump(39, held[3])
    window.until(
        lambda: (
            window.report.step == held[3] and 39 in window.report.cells and shows_the_truth(window)
        )
    )
    controls.jump(20)
    window.until(lambda: "Pause training" in window.report.problem)
    assert set(window.report.unread) == {20}
    assert window.report.cells[1].channels["qpos"][0] == trainers.position(np.array(held[3]), 1)

    controls.follow_trainer(Mode.PAUSE)
    window.frame(20)
    assert window.report.steps == held
    window.agree()
    window.until(
        lambda: controls.trainer.paused and shows_the_truth(window) and 20 in window.report.cells
    )
    steps = history.steps
    time.sleep(0.2)
    controls.jump(25, steps[1])
    window.until(
        lambda: (
            window.report.step == steps[1] and 25 in window.report.cells and shows_the_truth(window)
        )
    )
    assert history.steps == steps and "PAUSED" in window.app.status

    controls.breakpoints.add(f"qpos > {steps.stop + 400.029}")
    window.until(lambda: controls.trainer._sent_condition)
    controls.follow_trainer(Mode.LIVE)
    window.agree()
    window.until(lambda: (controls.selected, window.report.step) == (30, steps.stop + 400))
    window.until(lambda: 30 in window.report.cells and shows_the_truth(window))
    assert controls.trainer.paused
    assert window.notice.startswith("Envs 30, 31, 32, 33, 34, 35, 36, 37 and 2 more met qpos > ")

    stop.set()
    controls.follow_trainer(Mode.HOLD)
    window.until(lambda: "has ended or died" in window.notice)
    window.pause_at(window.report.steps[2])
    assert shows_the_truth(window)
    controls.start_saving()
    window.write(tmp_path / "kept", "The shown envs")
    assert bs.open(tmp_path / "kept").steps == window.report.steps


@pytest.mark.filterwarnings("ignore:The branch replays")
@pytest.mark.slow
def test_a_branch_of_a_paused_trainer_says_so_and_stops_where_its_inputs_end(trainer, show):
    window = show(trainer[1])
    window.until(lambda: len(window.report.steps) > 20)
    window.controls.follow_trainer(Mode.PAUSE)
    window.until(lambda: window.controls.trainer.paused and window.report.paused)
    # Env 0's episodes end at every seventh step.
    window.pause_at(window.report.steps[-1] // 7 * 7 - 4)
    window.open_panel("debug").form.submit([])
    window.until(
        lambda: (
            window.controls
            and window.report.can_go_back
            and window.report.paused
            and window.report.step
        )
    )
    assert window.report.steps == range(5)
    assert window.app.status.startswith("TRAINING IS PAUSED")
