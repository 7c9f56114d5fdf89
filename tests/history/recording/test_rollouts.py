"""Other people's arrays and states as a history."""

import io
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


def test_a_notebook_shows_the_summary_with_names_as_text():
    model = mujoco.MjModel.from_xml_string(tasks.SLIDER.replace("slider", "&lt;b&gt;"))
    qpos = np.zeros((5, 3, 1))
    qpos[2:, 1] = np.nan
    table = ElementTree.fromstring(bs.from_arrays(model, qpos=qpos, dt=0.5)._repr_html_())
    shown = {name.text: value.text for name, value in table}
    assert shown["task"] == "<b> on mujoco"
    assert shown["steps"] == "5: 0 to 4, 0.5 s each, 2 s in all"
    assert shown["health"] == "1 unhealthy (not finite): env 1 at step 2"
