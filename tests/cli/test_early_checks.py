"""What needs neither JAX nor Warp to be refused is refused before they are loaded."""

import importlib
import json
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import batchstudio as bs
from tests.support import logged

RECORD = "record --steps 1 --out new"
REFUSALS = {
    "--num-envs=-3": "--num-envs must be a whole number, 1 or more",
    "--history nan": "--history must be",
    "--seed=-1": "--seed must be",
    "--backend mjz": "Did you mean 'mjx'?",
    "--env gone.xml": "gone.xml does not exist",
    "--env cut.xml": "Cannot load the model cut.xml",
    "--env ball.xml --keyframe home": "Unknown keyframe",
    "--env quadraped": "Did you mean 'quadruped'?",
    "--env CartpoleBalanse": "Did you mean 'CartpoleBalance'",
    "--env CartpoleBalance --reset-noise 1": "are for model files",
    "--env gone.py:make": "gone.py does not exist",
    "--env nowhere.tasks:make": "No module named 'nowhere'",
    "--set a=1": "--set is for Playground's tasks",
    "--policy gone.onnx": "gone.onnx does not exist",
    "--policy script.pt": "script.pt is a TorchScript file",
    "--policy gone/": "gone does not exist",
    "--policy a": "There is no checkpoint in a",
    "--policy randon": "Did you mean 'random'?",
    "--policy gone.py:act": "gone.py does not exist",
    "--stochastic": "--stochastic is for a checkpoint",
    "--randomize mine": "Unknown randomiser",
    "--num-hosts 2": "--distributed HOST:PORT",
    "--viewer wb": "Did you mean 'web'?",
    "--viewer lite --public": "are for the web viewer",
    "--port 70000": "65535",
    "--overlays comet": "Unknown overlay",
    "--plugins gone.py": "gone.py does not exist",
    "--hot-reload modle": "Did you mean 'model'?",
    "--break reward<>1": "reward<>1",
    f"{RECORD} --steps=-1": "--steps must be",
    f"{RECORD} --env gone.xml": "gone.xml does not exist",
    f"{RECORD} --num-envs 4 --envs 4": "0 to 3",
    f"{RECORD} --out a": "a exists",
    f"{RECORD} --out ball.xml/new": "ball.xml is a file",
    "replay gone.zarr": "does not exist",
    "replay a --ghost gone.zarr": "does not exist",
    "replay a --model gone.xml": "does not exist",
    "replay a --port 0": "--port must be",
    "attach --viewer wb": "Did you mean 'web'?",
    "info gone.zarr": "does not exist",
    "explain a --env 99": "Env 99 is not in",
    "compare a gone.zarr": "does not exist",
    "render a --out there.png": "there.png exists",
    "render a --out new.png --size 1x1": "The width must be",
    "publish gone --tensorboard new": "does not exist",
    "run --history=-1 -- true": "--history must be",
    "bench --num-envs 0": "--num-envs must be",
    "bench --only troughput": "Did you mean 'throughput'?",
    "bench --sweep --minutes=-1": "--minutes must be",
    "bench --sweep --out there.png": "there.png exists",
}
SCRIPT = """
import contextlib, io, json, sys
from batchstudio import cli
from batchstudio.history.model import playground_internals

results = {}
for words in sys.argv[1:]:
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = cli.main(words.split())
    results[words] = status, said.getvalue(), [name for name in ("jax", "warp") if name in sys.modules]
print(json.dumps([results, playground_internals.task_names()]))
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """What one new process has said to each command, and the Playground tasks that it knows."""
    folder = tmp_path_factory.mktemp("early")
    for name, text in {"ball.xml": logged.XML, "cut.xml": "<mujoco>", "there.png": ""}.items():
        (folder / name).write_text(text)
    with zipfile.ZipFile(folder / "script.pt", "w") as archive:
        archive.writestr("script/constants.pkl", "")
    bs.from_arrays(logged.MODEL, qpos=np.zeros((3, 1))).save(folder / "a")
    command = [sys.executable, "-c", SCRIPT, *REFUSALS]
    return json.loads(subprocess.check_output(command, cwd=folder, timeout=120))


def test_each_is_refused_before_jax_and_warp_are_loaded(outcomes):
    for words, (status, said, loaded) in outcomes[0].items():
        assert (status, loaded) == (2, []), words
        assert REFUSALS[words] in said


def test_the_names_that_are_known_early_are_the_real_ones(outcomes):
    from batchstudio.base import recipe
    from batchstudio.rl.tasks import task_loader
    from batchstudio.steppers.engines import backends

    assert tuple(backends.ENGINES) == recipe.BACKENDS
    assert tuple(task_loader.BUILT_IN) == recipe.BUILT_IN_TASKS
    playground = importlib.import_module("mujoco_playground")
    assert len(outcomes[1]) == 3
    assert outcomes[1] == {name: list(getattr(playground, name).ALL_ENVS) for name in outcomes[1]}
