"""A user's own adapter: the example of docs/reference/adapters.md, and the mistakes that one can make in it."""

import copy
import importlib
import os
import pickle
import re
import shlex
import socket
import subprocess
import sys
import tomllib

import mujoco
import numpy as np
import pytest

import batchstudio as bs
from tests.support.running import ROOT, WITHOUT_WARP

PAGE = (ROOT / "docs" / "reference" / "adapters.md").read_text()
FILES = dict(re.findall(r"```py\n# (\w+\.py)\n(.*?)```", PAGE, re.DOTALL))
(TOML,) = re.findall(r"```toml\n(.*?)```", PAGE, re.DOTALL)
(COMMAND,) = re.findall(r"```sh\nbatchstudio (.*?)\n```", PAGE)


def points_of(toml):
    return tomllib.loads(toml)["project"]["entry-points"]["batchstudio.trainers"]


def install(folder, points):
    """Writes what pip writes for a package with these entry points."""
    (info := folder / "swing-1.0.dist-info").mkdir(exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: swing\nVersion: 1.0\n")
    lines = [f"{name} = {value}" for name, value in points.items()]
    (info / "entry_points.txt").write_text("\n".join(["[batchstudio.trainers]", *lines]))
    importlib.invalidate_caches()


@pytest.fixture
def package(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    install(tmp_path, points_of(TOML))
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def run_the_command(folder, *options):
    words = [sys.executable if word == "python" else word for word in shlex.split(COMMAND)]
    paths = os.pathsep.join([str(folder), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, "-m", "batchstudio", words[0], *options, *words[1:]],
        cwd=folder,
        env=os.environ | WITHOUT_WARP | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )


def new_envs(count=8):
    return importlib.import_module("swing_trainer").SwingEnvs(count)


def true_angles():
    """Returns `[steps, envs]` of the script's angles before each reset, from MuJoCo alone."""
    model = mujoco.MjModel.from_xml_string(importlib.import_module("swing_trainer").XML)
    actions, angles = np.random.default_rng(0).normal(size=(200, 8)), np.zeros((200, 8))
    for env in range(8):
        data = mujoco.MjData(model)
        for step in range(200):
            data.ctrl[0] = actions[step, env]
            mujoco.mj_step(model, data, nstep=2)
            angles[step, env] = data.qpos[0]
            if abs(data.qpos[0]) > 1:
                mujoco.mj_resetData(model, data)
    return angles


@pytest.mark.slow
@pytest.mark.parametrize("adapter_imports_the_trainer", [False, True])
def test_run_records_the_unchanged_script_of_the_page(package, adapter_imports_the_trainer):
    if adapter_imports_the_trainer:
        for name, first in [("swing_adapter", "swing_trainer"), ("train_swing", "swing_adapter")]:
            (package / f"{name}.py").write_text(f"import {first}\n" + FILES[f"{name}.py"])
    done = run_the_command(package)
    assert done.returncode == 0 and "batchstudio attach trainer" in done.stderr
    assert "cannot" not in done.stderr
    clip = bs.Run(package / "runs" / "swing").clips[-1].history
    angles = true_angles()[np.ix_(clip.steps, clip.env_ids)]
    assert (np.abs(angles) > 1).any()
    np.testing.assert_array_equal(clip.read("qpos")[..., 0], angles)
    np.testing.assert_array_equal(clip.read("done"), np.abs(angles) > 1)
    assert (clip.dt, clip.store.origin.task) == (0.02, "Swing")
    assert clip.store.origin.tags["settings"] == {"num_envs": 8}


@pytest.mark.slow
def test_run_takes_a_numbered_name_if_another_job_has_its_name(package):
    with bs.Probe(mujoco.MjModel.from_xml_string("<mujoco/>"), "array"):
        done = run_the_command(package, "--name", "array")
    assert done.returncode == 0 and "batchstudio attach array-2\n" in done.stderr
    assert f"array-2 listens on {socket.gethostname()} at /" in done.stderr
    assert bs.Run(package / "runs" / "swing").clips


@pytest.mark.slow
def test_training_goes_on_if_the_adapter_fails_and_run_names_its_line(package):
    broken = FILES["swing_adapter.py"].replace("len(env.envs)", "env.size")
    (package / "swing_adapter.py").write_text(broken)
    (package / "train_swing.py").write_text(FILES["train_swing.py"] + "print('trained')")
    done = run_the_command(package)
    assert (done.returncode, done.stdout) == (0, "trained\n")
    assert re.search(r"not recorded.*swing_adapter\.py:\d+: AttributeError.*size", done.stderr)


def test_watch_finds_the_adapter_through_wrappers_and_closing_undoes_its_hooks(package):
    envs = new_envs(2)
    before = set(vars(envs))
    with bs.watch(type("Wrapped", (), {"unwrapped": envs})()) as probe:
        for step in range(5):
            if step == 3:
                envs.reset()
            envs.step(np.array([[0.0], [0.01]]))
        history = probe.history()
        assert history.read("episode_step")[:, 0].tolist() == [1, 2, 3, 1, 2]
        assert history.rank("action", "max", component="torque")[0].env == 1
    assert set(vars(envs)) == before


def test_an_adapter_that_is_given_gets_the_env_inside_the_wrappers_too(package):
    envs, adapter = new_envs(2), importlib.import_module("swing_adapter").SwingAdapter
    with bs.watch(type("Wrapped", (), {"unwrapped": envs})(), adapter=adapter) as probe:
        envs.step(np.ones((2, 1)))
        assert probe.history().read("qpos")[0, 0] == envs.envs[0].qpos


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda envs: pickle.loads(pickle.dumps(envs))])
def test_a_copy_of_a_watched_env_steps_itself_and_is_not_recorded(package, copied):
    envs, actions = new_envs(2), np.ones((2, 1))
    with bs.watch(envs) as probe:
        envs.step(actions)
        other = copied(envs)
        other.step(actions)
        assert (envs.envs[0].time, other.envs[0].time) == (0.02, 0.04)
        assert len(probe.history().steps) == 1


def test_a_subclass_gets_its_own_adapter_and_a_users_adapter_replaces_ours(package, monkeypatch):
    (package / "tall.py").write_text(
        "import batchstudio as bs, swing_adapter, swing_trainer\n"
        "class TallEnvs(swing_trainer.SwingEnvs): ...\n"
        "class TallAdapter(swing_adapter.SwingAdapter):\n"
        "    env_class = 'TallEnvs'\n"
        "    describe = classmethod(lambda _, env: bs.EnvDescription(env.model, task='Tall'))\n"
    )
    ours = "mjlab.envs.manager_based_rl_env"
    install(package, points_of(TOML) | {ours: "tall:TallAdapter"})
    tall = importlib.import_module("tall")
    monkeypatch.setitem(sys.modules, ours, sys.modules.pop("tall"))
    monkeypatch.setitem(sys.modules, "tall", tall)
    for envs, task in [(tall.TallEnvs(1), "Tall"), (new_envs(1), "Swing")]:
        with bs.watch(envs) as probe:
            envs.step(np.zeros((1, 1)))
            assert probe.history().store.origin.task == task


def test_an_exception_in_a_hook_is_logged_once_and_the_step_returns_as_usual(package, caplog):
    class Faulty(importlib.import_module("swing_adapter").SwingAdapter):
        def add_row(self, result, actions):
            raise KeyError("height")

    watched, plain = new_envs(), new_envs()
    with bs.watch(watched, adapter=Faulty):
        for _ in range(3):
            np.testing.assert_equal(watched.step(np.ones((8, 1))), plain.step(np.ones((8, 1))))
    (message,) = caplog.messages
    assert "SwingEnvs.advance" in message and "KeyError: 'height'" in message


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(bs.Adapter)", "", "must be a subclass of batchstudio.Adapter"),
        ("def attach", "def hook", "must define attach"),
        ("import numpy", "import nmupy", r"swing_adapter\.py:1: ModuleNotFoundError"),
        ("class SwingAdapter", "class Other", "Loading the adapter.*SwingAdapter"),
        ('= "SwingEnvs"', '= "SwingEnv"', "env_class.*'SwingEnv'.*Did you mean 'SwingEnvs'"),
        ("return bs.EnvDescription(", "return (lambda *_, **__: {})(", "EnvDescription, not dict"),
        ('["torque"]', '"torque"', "components.*list of names"),
        ('"advance"', '"advnace"', "SwingEnvs has no method 'advnace'. Did you mean 'advance'"),
        ('"advance"', '"model"', "SwingEnvs.model is not a method"),
        ('"advance"', "self.env.advance", "the name of a method"),
        ('self.env, "advance"', 'type(self.env), "advance"', "one object.*SwingEnvs"),
        ("    @classmethod\n", "", "needs @classmethod"),
    ],
)
def test_a_mistake_in_an_adapter_is_named_and_leaves_no_probe(package, old, new, message):
    assert old in FILES["swing_adapter.py"]
    (package / "swing_adapter.py").write_text(FILES["swing_adapter.py"].replace(old, new))
    with pytest.raises(bs.Error, match=message):
        bs.watch(new_envs(), "swing")
    bs.Probe(new_envs().model, "swing").close()


def test_both_distributions_have_the_same_adapters():
    full, light = (ROOT / each / "pyproject.toml" for each in (".", "packaging/probe"))
    assert points_of(full.read_text()) == points_of(light.read_text())
