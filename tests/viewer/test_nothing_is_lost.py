"""The window keeps the user's work, and claims no more than its rows show."""

import threading

import numpy as np
import pytest
from mujoco.studio import messages, sim
from mujoco.studio.dear_imgui import dear_imgui as imgui

import batchstudio as bs
from batchstudio.history.memory_store import MemoryStore
from batchstudio.history.schema.state import Health
from batchstudio.link import live_clips, trainer_controls
from batchstudio.link.trainer_controls import Mode
from batchstudio.viewer.panels import heat_map, save_dialog
from batchstudio.viewer.ui.question import Loss
from batchstudio.viewer.ui.workspace import Picked, Ranking
from tests.support import trainers
from tests.viewer.panels.test_debugger import settled


def rollout(**channels):
    steps, envs = next(iter(channels.values())).shape[:2]
    return bs.from_arrays(trainers.MODEL, qpos=np.zeros((steps, envs, 1)), **channels)


def heat_map_of(window):
    return settled(window, window.open_panel("batch").heat_map.query)


def pause(window):
    window.controls.toggle_pause()
    window.until(lambda: window.report.paused and not window.report.replaying)


def test_each_way_to_lose_rows_asks_first(show, counter):
    counter.step(5)
    window = show(counter)
    pause(window)
    steps, question = counter.history.steps, window.controls.workspace.question
    window.pause_at(steps[-2])

    def edit_gravity():
        with window.app._send_if_changes():
            window.app.model.opt.gravity[2] = -1

    for loss, action in [
        (Loss.RESET, window.controls.reset),
        (Loss.RESET, window.app.reset_physics),
        (Loss.RELOAD, window.app.reload_model),
        (Loss.OPTIONS, edit_gravity),
        (Loss.RESUME, window.controls.resume_here),
    ]:
        action()
        window.frame(3)
        assert question.loss is loss
        window.key(imgui.Key.Enter)
        window.key(imgui.Key.Escape)
        assert question.loss is None and counter.history.steps == steps
    assert window.viewer.model.opt.gravity[2] != -1

    window.controls.reset()
    question.never_again = True
    window.agree()
    window.until(lambda: window.report.steps == range(1))
    window.step_on(2)
    window.controls.reset()
    window.until(lambda: window.report.steps == range(1))


def test_a_branch_keeps_the_plots_and_a_cross_check_goes_with_its_env_and_rows(show, counter):
    counter.step(5)
    window = show(counter)
    pause(window)
    window.pause_at(window.report.steps[-3])
    plots = window.open_panel("plots")
    plots.plots[0].is_removed = True
    plots.add("qpos", 0)
    window.frame(2)
    picks = [plot.picker.picked for plot in plots.plots]
    debug = window.open_panel("debug")
    debug.cross_check()
    window.until(lambda: debug.checked)
    debug.form.settings.num_envs, debug.form.settings.noise = 5, "0.25"
    debug.form.submit([])
    for in_branch in (True, False):
        window.until(lambda b=in_branch: window.controls and window.report.can_go_back == b)
        assert [plot.picker.picked for plot in window.open_panel("plots").plots] == picks
        debug = window.open_panel("debug")
        assert debug.form.settings.noise == "0.25" and (debug.checked is None) == in_branch
        window.controls.go_back()
        if in_branch:
            window.agree()

    window.controls.select(1)
    assert debug.checked is None
    window.controls.select(0)
    assert debug.checked is not None
    window.controls.reset()
    window.agree()
    window.until(lambda: debug.checked is None)


def test_playing_the_past_stops_at_a_breakpoint_and_names_every_env(show, cartpole):
    cartpole.step(60)
    window = show(cartpole)
    pause(window)
    steps = cartpole.history.steps
    window.pause_at(steps[-40])
    later = range(steps[-39], steps.stop)
    lean, age = (cartpole.history.read(n, steps=later) for n in ("qpos", "episode_step"))
    target = age[20, 0]
    met = (age == target) & (lean[..., 1] > 0)
    row = met.any(axis=1).argmax()
    first, second, *_ = np.flatnonzero(met[row])
    assert window.controls.breakpoints.add(f"episode_step == {target} and qpos[1] > 0")
    window.controls.toggle_pause()
    window.until(lambda: "met" in window.notice and window.report.step == later[row])
    assert window.notice.startswith(f"Envs {first}, {second}") and window.report.paused
    assert cartpole.history.steps[-1] >= steps[-1]


@pytest.mark.parametrize("spread", [0, 3e-8])
def test_values_that_differ_only_by_rounding_are_shown_as_equal(show, spread):
    data = heat_map_of(show(rollout(reward=0.107 + spread * np.arange(8.0)[None] / 8)))
    assert data.span[0] == data.span[1] and not len(data.worst(5))
    assert tuple(data.pixels[2, 2]) == heat_map.EQUAL


def test_a_small_real_difference_has_a_legend_that_shows_it(show):
    data = heat_map_of(show(rollout(reward=0.107 + 1e-5 * np.arange(8.0)[None])))
    assert [data.text(end) for end in data.span] == ["0.107", "0.1071"]


def test_the_first_ranking_has_the_failures_and_then_the_lowest_mean_reward(show):
    reward = np.tile([0.5, 0.4, 0.9, 0.1, 0.8, 0.7], (10, 1))
    reward[3] = 0
    done, success = np.zeros((2, 10, 6), bool)
    done[6, 2] = done[8, 4] = done[2, 5] = success[2, 5] = True
    history = rollout(reward=reward, done=done, success=success)
    ranked = heat_map_of(show(history)).ranked
    assert ranked["position"].tolist() == [4, 2, 3, 1, 0, 5]
    assert ranked["step"][:2].tolist() == [8, 6]
    assert [hit.env for hit in history.failures()] == [2, 4]


def test_a_missing_env_is_answered_with_those_that_there_are(show):
    controls = show(rollout(reward=np.zeros((2, 40))).snapshot([3, 17, 39])).controls
    controls.select_typed("20")
    assert controls.env_problem == "There is no env '20' here. The envs are 3, 17, 39."


def test_dropped_contacts_neither_hide_a_nan_nor_crowd_it_out_of_a_clip():
    store = rollout(reward=np.zeros((9, 60))).store
    rows = store.request(np.arange(9), np.arange(60)).result()
    rows["health"][1, 10:] = Health.CONTACTS_DROPPED
    rows["health"][5, 55] = Health.NOT_FINITE
    ring = MemoryStore(store.origin, store.layout, store.env_ids, 0, rows)
    clip = live_clips.copy_clip(ring, live_clips.NO_CLIP, [0], [])
    assert clip.health[[0, 54, 55]].tolist() == [0, 4, 4 | 1]
    assert clip.rows.keys() == {0, 55, *range(10, 18)}


@pytest.fixture
def trainer():
    """The pose of env 35 is NaN in every tenth step."""
    probe, stop = bs.Probe(trainers.MODEL, "kept", history=3.0, dt=0.1), threading.Event()
    envs = np.arange(40)

    def train():
        for step in range(10**9):
            data, channels = trainers.row(step, envs)
            data["qpos"][35] = np.nan if step % 10 == 0 else data["qpos"][35]
            probe.record(data, reward=channels["reward"])
            if stop.wait(0.002):
                return probe.close()

    (thread := threading.Thread(target=train)).start()
    yield stop, bs.open("kept")
    stop.set()
    thread.join()


def hold(window):
    window.until(lambda: len(window.report.steps) > 25)
    window.controls.follow_trainer(Mode.HOLD)
    window.until(
        lambda: window.report.paused and window.report.steps == window.controls.store.steps
    )
    return window.report.steps


def test_a_held_clip_has_the_nan_and_outlasts_a_breakpoint_and_the_trainer(trainer, show):
    stop, history = trainer
    window = show(bs.open("kept"))
    controls, held = window.controls, hold(window)
    window.until(lambda: window.report.health_report.health[35:36].tolist() == [1])
    assert 35 in controls.readable and len(controls.readable) < 40
    missing = min(set(range(40)) - set(controls.readable))
    scopes = save_dialog.scopes(missing, [0, missing], controls.readable)
    assert list(scopes.values()) == [[0], controls.readable.tolist()]

    step = history.steps.stop + 300
    controls.breakpoints.add(f"qpos > {step}")
    window.until(lambda: "training waits" in window.notice and "PAUSED" in window.app.status)
    assert window.report.steps == held

    panel = window.open_panel("batch").heat_map
    panel.choose(Ranking(Picked("reward"), heat_map.NOW, False, False))
    for cursor in (held[2], held[20]):
        window.pause_at(cursor)
        values = settled(window, panel.query).values
        assert values[3] == -trainers.position(np.array(cursor), 3)

    controls.breakpoints.add(f"qpos > {trainers.position(np.array(held[5]), 3)}")
    window.pause_at(held[2])
    controls.toggle_pause()
    window.until(lambda: " met qpos" in window.notice and window.report.paused)
    assert window.report.step in held[3:7] and window.report.steps == held

    stop.set()
    controls.breakpoints.remove(controls.breakpoints.set[1])
    controls.breakpoints.remove(controls.breakpoints.set[0])
    window.until(lambda: controls.trainer.mode is Mode.GONE)
    panel.choose(Ranking(Picked("reward"), "max", True, False))
    assert settled(window, panel.query).values[3] == -trainers.position(np.array(held[0]), 3)


def let_training_pass(window, history):
    """Draws frames until the trainer has overwritten every row that the window shows."""
    newest = window.report.steps.stop
    window.until(lambda: history.steps.start > newest + 30)


def live(show):
    """Returns a window in Live that would take a new clip as soon as one has been played."""
    window = show(bs.open("kept"))
    window.controls.set_speed(4.0)
    window.until(lambda: len(window.report.steps) > 25)
    return window


def test_save_in_live_writes_the_clip_that_was_on_show(trainer, show, tmp_path):
    window = live(show)
    controls = window.controls
    controls.select(2)
    controls.start_saving()
    seen = controls.store.steps
    let_training_pass(window, trainer[1])
    window.key(imgui.Key.Space)
    controls.trainer.fetch_soon()
    let_training_pass(window, trainer[1])
    assert window.report.paused
    window.write(tmp_path / "seen.zarr")
    saved = bs.open(tmp_path / "seen.zarr")
    assert (saved.env_ids, saved.steps) == ([2], seen)
    np.testing.assert_array_equal(saved.read("qpos").ravel(), trainers.position(np.array(seen), 2))


@pytest.mark.parametrize(
    "keep",
    [
        lambda window: window.controls.seek(window.report.steps[5]),
        lambda window: window.key(imgui.Key.LeftArrow),
        lambda window: window.key(imgui.Key.Space),
        # Studio's own button does not pass through our controls.
        lambda window: window.viewer.send_to_sim(
            messages.RequestPauseEvent(sim.PauseState.NORMAL_PAUSED)
        ),
    ],
    ids=["scrub", "left", "space", "studio"],
)
def test_no_key_replaces_a_kept_clip_and_the_buttons_ask(trainer, show, keep):
    window = live(show)
    controls = window.controls
    keep(window)
    window.until(lambda: window.report.paused and controls.trainer.mode is Mode.HOLD)
    kept = controls.store.steps
    let_training_pass(window, trainer[1])
    window.pause_at(kept[-3])
    window.key(imgui.Key.Space)
    window.until(lambda: window.report.step == kept[-1] and window.report.paused)
    for key in ("P", "RightArrow", "PageDown", "DownArrow", "Z", "Z", "R", "Period", "Enter"):
        window.key(getattr(imgui.Key, key))
    for mode in (Mode.PAUSE, Mode.LIVE):
        controls.follow_trainer(mode)
        assert controls.workspace.question.loss is Loss.CLIP
    let_training_pass(window, trainer[1])
    assert controls.store.steps == kept
    window.agree()
    window.until(lambda: window.report.steps.start > kept.stop and not window.report.paused)
    assert controls.trainer.mode is Mode.LIVE


def test_a_clip_that_is_on_its_way_does_not_replace_one_that_is_kept(trainer, show, monkeypatch):
    window, fetch = live(show), trainer_controls.copy_clip
    controls, kept = window.controls, []

    def fetch_during_a_scrub(*arguments):
        controls.trainer.keep_clip()
        kept.append(controls.store.steps)
        return fetch(*arguments)

    monkeypatch.setattr(trainer_controls, "copy_clip", fetch_during_a_scrub)
    window.until(lambda: kept)
    let_training_pass(window, trainer[1])
    assert kept == [window.report.steps]


@pytest.mark.parametrize("action", ["start_saving", "toggle_pause", "step_back", "hold"])
def test_a_clip_that_is_not_on_screen_yet_is_not_the_one_that_is_kept(
    trainer, show, tmp_path, action
):
    window = live(show)
    controls, store = window.controls, window.controls.store
    controls.set_speed(1.0)
    window.until(lambda: window.report.step in window.report.steps[2:-5])
    seen, step = window.report.steps, window.report.step
    # The sim thread goes on to the next clip, while the viewer's thread draws no frame.
    while store.steps.start < seen.stop:
        controls.trainer.mark_seen()
        controls.trainer.fetch_soon()
        window.handle.sync()
    window.handle.sync()
    controls.follow_trainer(Mode.HOLD) if action == "hold" else getattr(controls, action)()
    assert store.steps == seen
    window.until(lambda: window.report.paused and window.report.revision == store.revision)
    assert window.report.steps == seen
    if action != "hold":
        assert window.report.step == step - (action == "step_back")
    if action == "start_saving":
        window.write(tmp_path / "seen.zarr")
        saved = bs.open(tmp_path / "seen.zarr").read("qpos").ravel()
        np.testing.assert_array_equal(saved, trainers.position(np.array(seen), 0))


def test_a_clip_that_is_playing_live_is_replaced_with_no_question(trainer, show):
    window = live(show)
    window.controls.follow_trainer(Mode.PAUSE)
    assert window.controls.workspace.question.loss is None
    window.until(lambda: window.controls.trainer.paused)
    window.controls.start_saving()
    window.frame(5)
    assert window.controls.trainer.mode is Mode.PAUSE and window.controls.readable is None


def test_a_key_is_no_shortcut_while_a_field_waits_for_the_focus(show, monkeypatch):
    window = show(rollout(reward=np.zeros((9, 2))))
    window.pause_at(4)
    monkeypatch.setattr(imgui, "SetKeyboardFocusHere", lambda _: None)
    window._window._ui.keep_focus()
    window.key(imgui.Key.DownArrow)
    assert window.controls.selected == 0
    window.frame(5)
    window.key(imgui.Key.DownArrow)
    assert window.controls.selected == 1
