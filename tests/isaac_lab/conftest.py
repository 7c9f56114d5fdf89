import os
import pathlib
import subprocess

import pytest

from tests.support.running import ROOT

BIN = ROOT / ".venv" / "probe-isaac" / "bin"


@pytest.fixture(scope="session")
def in_isaac_lab(tmp_path_factory):
    """Returns the arguments for `subprocess` that run a command in Isaac Lab's environment."""
    assets = tmp_path_factory.mktemp("assets")
    subprocess.check_call([BIN / "python", pathlib.Path(__file__).with_name("assets.py"), assets])
    variables = {"ISAACSIM_ASSET_ROOT": str(assets), "PATH": f"{BIN}:{os.environ['PATH']}"}
    return {"env": os.environ | variables | {"OMP_NUM_THREADS": "1"}, "text": True}
