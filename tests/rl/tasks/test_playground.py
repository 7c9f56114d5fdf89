"""Playground's tasks by name, against their own `reset` and `step`."""

import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.base.recipe import Recipe
from batchstudio.history.model import playground_internals
from batchstudio.rl.tasks import task_loader

pytestmark = pytest.mark.slow


def wiggle(obs, rng):
    return jnp.sin(50 * obs[:1])


@pytest.mark.parametrize(("backend", "impl"), [("mjx", "jax"), ("warp", "warp")])
def test_rows_equal_those_of_a_plain_loop(backend, impl):
    from mujoco_playground import registry

    sim = bs.Simulation(
        "CartpoleBalance",
        backend=backend,
        num_envs=3,
        seed=4,
        policy=wiggle,
        settings={"episode_length": "20", "ctrl_dt": "0.02"},
    )
    sim.step(21)
    env = registry.load("CartpoleBalance", config_overrides={"impl": impl, "ctrl_dt": 0.02})
    step = jax.jit(jax.vmap(lambda state: env.step(state, wiggle(state.obs, None))))
    state = jax.jit(jax.vmap(env.reset))(jax.random.split(jax.random.PRNGKey(4), 3))
    for row in range(21):
        expected = {"qpos": state.data.qpos, "qvel": state.data.qvel, "reward": state.reward}
        expected |= {f"metrics/{name}": value for name, value in state.metrics.items()}
        for name, value in expected.items():
            np.testing.assert_allclose(sim.history.read(name, steps=row)[0], value, atol=1e-5)
        state = step(state)
    assert sim.history.dt == 0.02
    assert [(e.steps, e.truncated) for e in sim.history.episodes()] == [(range(1, 21), True)] * 3


def test_action_repeat_makes_one_row_of_several_steps():
    sim = bs.Simulation("CartpoleBalance", num_envs=1, settings={"action_repeat": 4})
    sim.step(2)
    row = sim.history.frame(0).channels
    assert (sim.history.dt, row["time"]) == pytest.approx((0.04, 0.08))
    assert 3.5 < row["reward"] <= 4


def test_settings_are_read_as_they_are_typed():
    typed = {
        "episode_length": "1e3",
        "sim_dt": " 1",
        "ctrl_dt": "2",
        "vision_config.use_shadows": "true",
    }
    _, env = task_loader.resolve(Recipe("CartpoleBalance", settings=typed))
    config = env._config
    assert (config.episode_length, config.sim_dt, config.vision_config.use_shadows) == (
        1000,
        1,
        True,
    )


def test_the_contact_pool_is_sized_for_the_batch():
    few, many = (
        task_loader.resolve(Recipe("CheetahRun"), n)[1]._config.naconmax for n in (4, 100_000)
    )
    assert 4 * 8 <= few < 1000 < 100_000 * 8 <= many


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--env cartpolebalance", "Did you mean 'CartpoleBalance'"),
        ("--env CartpoleBalance --set episode_lenght=5", "Did you mean 'episode_length'"),
        ("--env CartpoleBalance --set episode_length=long", "takes a value like 1000, not 'long'"),
        ("--env CartpoleBalance --set episode_length=0", "episode_length"),
        ("--env CartpoleBalance --set impl=warp", "--backend"),
        ("--env CartpoleBalance --set fast", "not KEY=VALUE"),
        ("--env CartpoleBalance --randomize", "no randomiser of its own"),
        ("--env cartpole --set a=1", "for Playground's tasks"),
    ],
)
def test_bad_settings_get_one_message(capfd, words, message):
    assert cli.main(words.split()) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


def test_a_robot_whose_meshes_cannot_be_downloaded_says_where_to_put_them(tmp_path, monkeypatch):
    from mujoco_playground._src import mjx_env

    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "menagerie")
    # With no git to be found, nothing is tried on the network.
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(bs.Error, match=f"could not be downloaded.*{tmp_path}/menagerie"):
        bs.Simulation("Go1JoystickFlatTerrain")


@pytest.mark.parametrize(
    ("module", "words", "extra"),
    [
        ("warp", "--env cartpole --backend warp", "warp"),
        ("mujoco_playground", "--env CartpoleBalance", "playground"),
        ("brax", "--env cartpole --policy .", "playground"),
        ("warp", "doctor", "warp"),
        ("mujoco_playground", "envs", "playground"),
    ],
)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, capsys, module, words, extra):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda n: None if n == module else find_spec(n)
    )
    (tmp_path / "ppo_network_config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    assert cli.main(words.split()) == (2 if words.startswith("-") else 0)
    assert f"pip install 'batchstudio[{extra}]'" in "".join(capsys.readouterr())


def test_envs_lists_ours_and_playgrounds(capsys):
    assert cli.main(["envs"]) == 0
    assert {"quadruped", "CartpoleBalance", "Go1JoystickFlatTerrain"} < set(
        capsys.readouterr().out.split()
    )


@pytest.mark.slow
def test_a_task_is_known_by_its_name_in_the_registry():
    from mujoco_playground import dm_control_suite

    for name in dm_control_suite.ALL_ENVS:
        env = dm_control_suite.load(name, config_overrides={"impl": "jax"})
        found, settings = playground_internals.name_and_settings(env)
        assert (found, settings["ctrl_dt"]) == (name, env.dt)


def test_vision_is_refused_with_the_cause():
    with pytest.raises(bs.Error, match=r"batch renderer.*vision=false"):
        bs.Simulation("CartpoleBalance", settings={"vision": "true"})
