"""Other people's arrays and states as a history."""

import contextlib
import io
import tracemalloc
import types
import zipfile
from xml.etree import ElementTree

import jax
import mujoco
import numpy as np
import pytest
from mujoco import rollout

import batchstudio as bs
from tests.support import tasks

MODEL = tasks.bare_arm()


def test_arrays_keep_their_values_and_get_episodes_and_health():
    qpos = np.random.default_rng(0).normal(size=(6, 3, 2))
    qpos[4, 1, 0], done = np.nan, np.zeros((6, 3))
    done[[2, 4], 2] = 1
    history = bs.from_arrays(MODEL, qpos=qpos, dt=0.5, done=done, reward=1 + done, obs={"a": qpos})
    assert history.read("obs/a").tobytes() == history.read("qpos").tobytes() == qpos.tobytes()
    assert history.read("episode_step", 2).ravel().tolist() == [0, 1, 2, 1, 2, 1]
    assert [(e.env, e.steps, e.total_reward) for e in history.episodes()][1] == (2, range(3, 5), 3)
    assert np.argwhere(history.read("health")).tolist() == [[4, 1]]
    assert history.frame(0, 3).data.time == 1.5
    assert bs.from_arrays(MODEL, qpos=qpos[:, 0]).read("qpos").shape == (6, 1, 2)


@pytest.mark.parametrize("name", ["a.npz", "a.npy"])
def test_the_states_of_mujoco_rollout_are_envs_first_even_when_square(tmp_path, name):
    first = np.zeros((4, 5))
    first[:, 1] = np.arange(4) / 10
    states, _ = rollout.rollout(MODEL, mujoco.MjData(MODEL), first, nstep=4)
    (np.savez if name == "a.npz" else np.save)(tmp_path / name, states)
    history = bs.open(tmp_path / name, model=MODEL)
    np.testing.assert_array_equal(history.read("qvel"), states[..., 3:].swapaxes(0, 1))
    assert history.dt == pytest.approx(0.01)


def test_lists_and_stacks_of_states():
    env = tasks.Puck()

    def step(state, _):
        data = state.data.replace(time=state.data.time + 0.1, qpos=state.data.qpos + 1)
        return (state._replace(data=data),) * 2

    first = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(0), 3))
    scanned = jax.lax.scan(step, first, length=3)[1]
    envs_first = jax.tree.map(lambda leaf: np.swapaxes(leaf, 0, 1), jax.device_get(scanned))
    listed = [jax.tree.map(lambda leaf, k=k: leaf[:, k], envs_first) for k in range(3)]
    for states in (scanned, envs_first, listed, [each.data for each in listed]):
        history = bs.from_states(env.mj_model, states)
        assert history.read("qpos")[..., 0].tolist() == [[1] * 3, [2] * 3, [3] * 3]
        assert history.dt == pytest.approx(0.1)
    assert bs.from_states(env.mj_model, listed).channels["command"] == (3,)
    with pytest.raises(bs.Error, match='axes="steps" or axes="envs"'):
        bs.from_states(env.mj_model, first)
    assert bs.from_states(env.mj_model, first, axes="envs").num_envs == 3


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"qpos": np.zeros((5, 3))}, r"\(5, 3\).*\(steps, 2\)"),
        ({"qpos": np.zeros((5, 2)), "qvel": np.zeros((4, 2))}, r"\(4, 2\).*\(5, 2\)"),
        ({"qpos": np.zeros((5, 2)), "done": np.zeros(3)}, r"done .*\(5,\).*\(3,\)"),
        ({"qvel": np.zeros((5, 2))}, "needs qpos"),
        ({"qpos": np.array([{}], object)}, "pickle"),
        ({"state": np.zeros((3, 3, 5))}, "--axes steps,envs or --axes envs,steps"),
        ({"state": np.zeros((3, 3, 6))}, r"\(3, 3, 6\).*steps, 5\)"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(bs.Error, match=message):
        bs.open(tmp_path / "a.npz", model=MODEL)


def test_a_size_that_a_file_only_claims_is_not_allocated(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**14, 2)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("qpos.npy", header.getvalue())
    with pytest.raises(bs.Error, match=r"would take .* TiB"):
        bs.open(tmp_path / "a.npz", model=MODEL)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("video", (1 << 25,), "'video' is left out"),
        ("qvel", (1, 1 << 25), "qvel has the shape"),
        ("done", (1 << 25,), "must be a number for each row"),
        ("obs", (1, 65 << 20), "the limit is 64"),
    ],
)
def test_what_is_not_used_is_not_unpacked(tmp_path, name, shape, message):
    large = np.broadcast_to(np.uint8(0), shape)
    np.savez_compressed(tmp_path / "a.npz", qpos=np.zeros((1, 2)), **{name: large})
    tracemalloc.start()
    expect, kind = (pytest.warns, UserWarning) if name == "video" else (pytest.raises, bs.Error)
    try:
        with expect(kind, match=message):
            bs.open(tmp_path / "a.npz", model=MODEL)
        assert tracemalloc.get_traced_memory()[1] < large.size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("axes", ["steps,envs", "envs,steps"])
def test_a_file_keeps_its_notes_and_what_lies_between_its_poses(tmp_path, axes):
    rewards = np.arange(1.0, 13).reshape(4, 3)
    arrays = {"qpos": np.zeros((5, 3, 2)), "rewards": rewards, "dones": rewards == 5}
    if axes == "envs,steps":
        arrays = {name: each.swapaxes(0, 1) for name, each in arrays.items()}
    notes = {"seed": 7, "robot": "arm", "joints": ["a", "b"]}
    np.savez(tmp_path / "a.npz", **arrays, **notes, dt=0.1, axes=axes.encode())
    bs.open(tmp_path / "a.npz", model=MODEL).save(tmp_path / "a.zip")
    history = bs.open(tmp_path / "a.zip")
    assert history.read("reward").tolist() == [[0, 0, 0], *rewards.tolist()]
    assert [hit[:2] for hit in history.failures()] == [(1, 2)]
    assert history.store.origin.tags == notes


@pytest.mark.parametrize(
    ("name", "value", "is_tag"),
    [
        ("axes", "xyz", True),
        ("axes", "envs", True),
        ("quat_order", "scalar first", True),
        ("hz", [1.5, 0, 2, 3], True),
        ("rewards", np.ones(4), False),
        ("dones", np.zeros(4, bool), False),
        ("target", np.ones((9, 3)), False),
        ("health", np.ones((8, 4)).tolist(), True),
        ("reward", np.array([[1], [1, 2]], object), False),
        ("fps", None, False),
    ],
)
def test_an_entry_that_means_something_else_is_a_tag_or_left_out(tmp_path, name, value, is_tag):
    np.savez(tmp_path / "a.npz", qpos=np.zeros((9, 4, 2)), dt=0.1, **{name: value})
    with contextlib.nullcontext() if is_tag else pytest.warns(UserWarning, match=f"'{name}' is"):
        history = bs.open(tmp_path / "a.npz", model=MODEL)
    assert (len(history.steps), history.num_envs, history.dt) == (9, 4, 0.1)
    assert history.store.origin.tags == ({name: value} if is_tag else {})
    assert history.channels == bs.from_arrays(MODEL, qpos=np.zeros((9, 4, 2))).channels


def test_the_time_in_the_states_counts_and_not_an_entry_beside_them(tmp_path):
    states = np.zeros((3, 6, 5))
    states[..., 0] = 0.1 * np.arange(6)
    np.savez(tmp_path / "a.npz", state=states, time=12.5)
    assert bs.open(tmp_path / "a.npz", model=MODEL).dt == pytest.approx(0.1)


def test_a_metric_that_the_first_state_lacks_is_kept():
    data = types.SimpleNamespace(qpos=np.zeros(2))
    states = [types.SimpleNamespace(data=data, metrics=each) for each in ({}, {"speed": 2.0})]
    speeds = bs.from_states(MODEL, states).read("metrics/speed")
    np.testing.assert_array_equal(speeds, [[np.nan], [2]])


def test_a_reward_that_a_state_lacks_is_nan_and_no_failure():
    data = types.SimpleNamespace(qpos=np.zeros((1, 2)))
    given = (None, np.ones(1), None, np.ones(1), np.full(1, np.nan))
    history = bs.from_states(MODEL, [types.SimpleNamespace(data=data, reward=r) for r in given])
    np.testing.assert_array_equal(history.read("reward")[:4, 0], [np.nan, 1, np.nan, 1])
    np.testing.assert_array_equal(history.read("episode_reward")[:4, 0], [np.nan, 1, np.nan, 2])
    assert np.flatnonzero(history.read("health")).tolist() == [4]
    assert [each.step for each in history.explain() if each.kind == "not_finite"] == [4]


def test_a_notebook_shows_the_summary_with_names_as_text():
    model = mujoco.MjModel.from_xml_string(tasks.SLIDER.replace("slider", "&lt;b&gt;"))
    qpos = np.zeros((5, 3, 1))
    qpos[2:, 1] = np.nan
    table = ElementTree.fromstring(bs.from_arrays(model, qpos=qpos, dt=0.5)._repr_html_())
    shown = {name.text: value.text for name, value in table}
    assert shown["task"] == "<b> on mujoco"
    assert shown["steps"] == "5: 0 to 4, 0.5 s each, 2 s in all"
    assert shown["health"] == "1 unhealthy (not finite): env 1 at step 2"


def ends(*steps):
    """Returns `[6, 3]` flags. Env `i` has its flag at `steps[i]`."""
    return np.arange(6)[:, None] == np.array([*steps, -1, -1, -1][:3])


def from_a_probe(**arrays):
    with bs.Probe(MODEL, history=1.0, dt=0.1) as probe:
        for step in range(6):
            probe.record({name: each[step] for name, each in arrays.items()})
        return probe.history().snapshot()


@pytest.mark.parametrize("source", [lambda **arrays: bs.from_arrays(MODEL, **arrays), from_a_probe])
@pytest.mark.parametrize(
    "given",
    [
        {"terminated": ends(2), "truncated": ends(-1, 4)},
        {"dones": ends(2, 4), "time_outs": ends(-1, 4)},
        {"terminals": ends(2)[..., None], "timeouts": ends(-1, 4)},
        {"Done": ends(2, 4) * 1.0, "truncation": ends(-1, 4) * 1.0},
        {"done": ends(2), "terminated": ends(1, 1, 1), "Truncated": ends(-1, 4)},
    ],
)
def test_other_tools_names_mean_the_same_and_stay_readable(source, given):
    values = np.arange(18.0).reshape(6, 3)
    others = {"rewards": values, "actions": -values[..., None], "observations": 2 * values}
    history = source(qpos=np.zeros((6, 3, 2)), **given, **others)
    assert [hit[:2] for hit in history.failures()] == [(0, 2)]
    assert [(each.env, each.truncated) for each in history.episodes()] == [(0, False), (1, True)]
    for ours, theirs in zip(("reward", "action", "obs"), others, strict=True):
        np.testing.assert_array_equal(history.read(ours), others[theirs])
    for name in given.keys() - {"done"} | others.keys():
        np.testing.assert_array_equal(history.read(name), (given | others)[name])


def test_rewards_with_several_terms_are_not_taken_for_the_reward():
    history = bs.from_arrays(MODEL, qpos=np.zeros((6, 3, 2)), rewards=np.zeros((6, 3, 4)))
    assert "reward" not in history.channels


@pytest.mark.parametrize(
    "timing",
    [
        {"fps": 50},
        {"ctrl_dt": 0.02, "dt": 0.004},
        {"ctrl_dt": 0, "dt": 0.02},
        {"dt": [0.02], "fps": 30},
    ],
)
def test_a_file_as_people_save_it_has_its_rate(tmp_path, timing):
    np.savez(tmp_path / "a.npz", qpos=np.zeros((5, 2)), seed=None, **timing)
    with pytest.warns(UserWarning, match="'seed' is left out"):
        assert bs.open(tmp_path / "a.npz", model=MODEL).dt == 0.02


@pytest.mark.parametrize(("timing", "noted"), [({"fps": 25}, 0.04), ({"dt": 0.002}, 0.002)])
@pytest.mark.parametrize("shape", [(9,), (9, 3), (3, 9)])
def test_an_increasing_time_counts_before_a_files_rate(tmp_path, shape, timing, noted):
    def dt_of(time, **stated):
        np.savez(tmp_path / "a.npz", qpos=np.zeros((*shape, 2)), time=time, **timing)
        return bs.open(tmp_path / "a.npz", model=MODEL, **stated).dt

    assert dt_of(0.02 * np.arange(9)) == pytest.approx(0.02)
    assert dt_of(0.02 * np.arange(9), dt=0.5) == 0.5
    assert dt_of(np.zeros(shape)) == dt_of(np.arange(9)) == dt_of(20.0 * np.arange(9)) == noted


@pytest.mark.parametrize("timing", [{"dt": []}, {"fps": 0}, {"fps": "fast"}, {"dt": np.nan}])
def test_a_bad_rate_is_named(tmp_path, timing):
    np.savez(tmp_path / "a.npz", qpos=np.zeros((5, 2)), **timing)
    with pytest.raises(bs.Error, match=f"{next(iter(timing))} must be"):
        bs.open(tmp_path / "a.npz", model=MODEL)


@pytest.mark.parametrize("shape", [(40, 7), (1, 50), (7, 7)])
def test_the_axes_come_from_time_or_else_the_steps_are_first(tmp_path, shape):
    qpos, time = np.zeros((*shape, 2)), np.broadcast_to(0.1 * np.arange(shape[1]), shape)
    for extra in ({}, {"time": 0 * time}):
        np.savez(tmp_path / "a.npz", qpos=qpos, **extra)
        assert bs.open(tmp_path / "a.npz", model=MODEL).num_envs == shape[1]
    history = bs.from_arrays(MODEL, qpos=qpos, time=time)
    assert (history.num_envs, len(history.steps), history.dt) == (*shape, pytest.approx(0.1))


def test_episodes_are_counted_across_the_blocks_of_a_long_rollout_which_is_a_copy():
    steps = np.arange(3000)[:, None] + np.zeros(64, int)
    qpos = np.zeros((3000, 64, 2))
    history = bs.from_arrays(MODEL, qpos=qpos, done=steps % 1000 == 999, reward=np.ones_like(steps))
    qpos[:] = 1
    assert [each.total_reward for each in history.episodes() if each.env == 9] == [1000] * 3
    assert not history.read("qpos").any() and not history.read("xfrc_applied", 3).any()
