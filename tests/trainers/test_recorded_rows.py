"""What the adapters keep of a camera, and of the state after a reset."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import recorded_envs
from tests.support.running import ROOT

pytestmark = pytest.mark.slow


def found_by(python, program, folder, **environment):
    others = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [python, "-P", recorded_envs.__file__, program]
    done = subprocess.run(
        command, cwd=folder, env=others | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_mjlabs_images_are_copied_only_if_asked_for(tmp_path):
    python = ROOT / ".venv" / "probe-3.11" / "bin" / "python"
    assert found_by(python, "mjlab_camera", tmp_path) == [[False, 0], [True, 3]]


def test_playgrounds_wrapper_for_rsl_rl_records_each_episodes_start(tmp_path):
    recorded, began, qpos = found_by(
        sys.executable, "playground_starts", tmp_path, PYTHONPATH=str(ROOT)
    )
    assert recorded == began != qpos
