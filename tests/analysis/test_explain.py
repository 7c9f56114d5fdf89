"""Each kind of fault is planted, and must be found at its env, step and component."""

import dataclasses
import json

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from batchstudio import cli
from batchstudio.history.model.models import Models
from tests.support import scenes
from tests.support.findings import place

# An elbow whose servo can give 2 N m, above a ball that lies on the floor.
MODEL = mujoco.MjModel.from_xml_string("""
<mujoco>
  <option timestep="0.02"/>
  <worldbody>
    <geom name="floor" type="plane" size="0 0 1"/>
    <body pos="0 0 1"><joint name="shoulder"/><geom size=".1" contype="0" conaffinity="0"/>
      <body><joint name="elbow" range="-90 90"/><geom size=".1" contype="0" conaffinity="0"/></body>
    </body>
    <body name="ball" pos="1 0 .05"><joint name="lift" type="slide"/><geom name="ball" size=".05"/></body>
  </worldbody>
  <actuator>
    <position name="shoulder" joint="shoulder" kp="10"/>
    <position name="elbow" joint="elbow" kp="10" forcerange="-2 2"/>
  </actuator>
</mujoco>""")
STEPS, ENVS = 100, 40


def healthy(seed=0):
    random = np.random.default_rng(seed)

    def noise(size, *shape):
        return size * random.normal(size=(STEPS, ENVS, *shape))

    return {
        "qpos": noise([0.02, 0.02, 0], 3),
        "qvel": noise(1, 3),
        "ctrl": noise(0.02, 2),
        "action": noise(1, 2),
        "obs": noise(1, 5),
        "reward": 1 + noise(0.1),
        "done": np.zeros((STEPS, ENVS), bool),
    }


def explained(arrays, env=None):
    return bs.from_arrays(MODEL, **arrays).explain(env)


def places(findings):
    return [place(finding) for finding in findings]


@pytest.mark.parametrize("seed", range(10))
def test_noise_is_no_finding(seed):
    assert explained(healthy(seed)) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "backend"),
    # MJX takes minutes for the last two, as the tests compile it.
    [("cartpole", "mjx"), ("quadruped", "mjx"), ("arm", "mujoco"), ("pile", "mujoco")],
)
def test_the_built_in_tasks_raise_no_false_alarm(task, backend):
    for seed in range(3):
        sim = bs.Simulation(task, backend=backend, num_envs=32, seed=seed)
        sim.step(200)
        found = sim.history.explain()
        # Some of their episodes do end early, and saying so is no alarm.
        assert [f.kind for f in found] == ["termination"] * bool(sim.history.failures()), found


def test_the_term_and_the_parameter_of_the_worst_envs_are_found():
    arrays, random = healthy(), np.random.default_rng(1)
    mass = MODEL.body_mass * random.uniform(1, 2, (ENVS, MODEL.nbody))
    heaviest = np.argsort(-mass[:, 2])[:4]
    slip = np.zeros((STEPS, ENVS))
    slip[:, heaviest], slip[70, heaviest[1]] = -0.6, -3
    arrays["metrics"] = {"reward": {"alive": arrays["reward"], "slip": slip}}
    arrays["reward"] = arrays["reward"] + slip
    history = bs.from_arrays(MODEL, **arrays)
    models = Models(lambda: MODEL, lambda: {"body_mass": mass}, np.arange(ENVS))
    history.store.origin = dataclasses.replace(history.store.origin, models=models)
    term, cause = history.explain()
    assert place(term)[:4] == ("reward_term", heaviest[1], 70, "metrics/reward/slip")
    assert place(cause)[:2] == ("cause", heaviest[0]) and "mass of" in cause.text


def test_a_command_that_decides_who_fails_is_found():
    arrays = healthy()
    command = np.random.default_rng(2).uniform(-1, 1, (ENVS, 3))
    arrays["done"][80] = np.abs(command[:, 2]) > 0.7
    arrays["command"] = np.broadcast_to(command, (STEPS, ENVS, 3))
    _, cause = explained(arrays)
    assert place(cause)[:4] == ("cause", np.abs(command[:, 2]).argmax(), 80, "command")
    assert "size of command" in cause.text


def test_the_command_prints_the_most_severe_first(tmp_path, capsys):
    arrays = healthy()
    arrays["ctrl"][50:, 3], arrays["obs"][90, 7, 3] = 1.0, np.nan
    history, path = bs.from_arrays(MODEL, **arrays), str(tmp_path / "run.zarr")
    history.save(path)
    found = history.explain()
    assert [finding.kind for finding in found] == ["not_finite", "saturation"]

    def printed(*words):
        assert not cli.main(["explain", path, *words])
        return capsys.readouterr().out

    expected = [dataclasses.asdict(finding) for finding in found]
    assert np.isnan(expected[0]["values"]["value"])
    expected[0]["values"]["value"] = None
    assert json.loads(printed("--json")) == expected
    assert found[1].text in " ".join(printed("--env", "3").split())
    assert printed("--env", "0") == "No fault or warning in 1 env and 100 steps.\n"
    assert cli.main(["explain", path, "--env", "40"]) == 2


def test_info_gives_the_reasons_and_the_rate_of_success(tmp_path, capsys):
    done, fell, success = np.zeros((3, 20, 4), bool)
    done[9], fell[9, 0], success[9, 1], success[4, 2], success[15] = (True,) * 5
    history = bs.from_arrays(
        MODEL,
        qpos=np.zeros((20, 4, 3)),
        done=done,
        termination={"fell": fell},
        metrics={"success": success},
    )
    history.save(tmp_path / "run.zarr")
    cli.main(["info", str(tmp_path / "run.zarr")])
    out = capsys.readouterr().out
    assert "3 ended by the task, 1 fell" in out and "25% at the end, 50% at any step" in out
    assert [len(episode) for episode in history.episodes()] == [4] * 4


def test_a_model_with_nothing_to_examine_gives_no_finding():
    model = mujoco.MjModel.from_xml_string(
        "<mujoco><worldbody><body><joint/><geom size='1'/></body></worldbody></mujoco>"
    )
    assert scenes.stepped(model, 0)[0].explain() == scenes.stepped(model, 30)[0].explain() == []


@pytest.mark.parametrize("flag", ["success", "termination/success"])
def test_an_episode_that_ends_in_success_is_no_finding(flag):
    arrays = healthy()
    arrays["command"] = np.broadcast_to(np.arange(ENVS, dtype=float), (STEPS, ENVS))
    arrays["done"][50, :10] = True
    assert [each.kind for each in explained(arrays)] == ["termination", "cause"]
    assert explained(arrays | {flag: arrays["done"]}) == []
