"""`Recipe` defines the options once, and Python, editors and the command line all show them."""

import inspect
import json
import os
import pathlib
import pydoc
import re
import subprocess
import sys

import numpy as np
import pytest

import batchstudio as bs
from batchstudio.base.recipe import Recipe
from batchstudio.cli import arguments

ROOT = pathlib.Path(__file__).parents[2]
RELEASED = {
    "task": "quadruped",
    "history": 5.0,
    "seed": 0,
    "stochastic": False,
    "deterministic": False,
    "reset_noise": 0.0,
    "devices": 1,
    "obs": True,
    **dict.fromkeys(["backend", "num_envs", "policy", "policy_obs", "randomize", "settings"]),
    **dict.fromkeys(["naconmax", "njmax", "episode_length", "channels", "keyframe"]),
}


def test_the_signature_has_every_option_with_its_default_and_only_the_task_by_position():
    parameters = inspect.signature(bs.Simulation).parameters.values()
    assert {each.name: each.default for each in parameters} == RELEASED
    others = [(each.name, each.kind.name) for each in parameters if each.kind != each.KEYWORD_ONLY]
    assert others == [("task", "POSITIONAL_OR_KEYWORD")]


def test_help_describes_every_option_once():
    text = pydoc.plain(pydoc.render_doc(bs.Simulation))
    described = re.findall(
        r"^ \| +(\w+): \S+ \S+ ", text.partition("Args:")[2].partition("Methods")[0], re.M
    )
    assert sorted(described) == sorted(RELEASED)


def test_a_misspelt_option_gets_the_nearest_name():
    with pytest.raises(
        bs.Error, match=r"Unknown option 'num_env'\. Did you mean 'num_envs'"
    ) as said:
        bs.Simulation("cartpole", num_env=4)
    assert isinstance(said.value, TypeError)


def test_numpys_numbers_can_be_stored():
    recipe = Recipe("arm", episode_length=np.int64(7), reset_noise=np.float32(0.5))
    stored = json.loads(json.dumps(recipe.to_json(bare=False)))
    assert (stored["episode_length"], stored["reset_noise"]) == (7, 0.5)


def test_every_flag_gives_its_option_and_is_in_the_docs():
    words = (
        "--env arm --backend warp --num-envs 2 --policy zero --policy-obs state --stochastic "
        "--randomize --set a=1 b=x=y --naconmax 3 --njmax 4 --deterministic --history 0.5 --no-obs "
        "--seed 6 --episode-length 7 --keyframe home --reset-noise 0.25 --devices 8"
    )
    parser = arguments.Parser("view", {"view": ""})
    arguments.add_simulation(parser)
    given = arguments.simulation(parser.read(words.split()))
    assert given == {
        "task": "arm",
        "backend": "warp",
        "num_envs": 2,
        "policy": "zero",
        "policy_obs": "state",
        "stochastic": True,
        "randomize": True,
        "settings": {"a": "1", "b": "x=y"},
        "naconmax": 3,
        "njmax": 4,
        "deterministic": True,
        "history": 0.5,
        "obs": False,
        "seed": 6,
        "episode_length": 7,
        "keyframe": "home",
        "reset_noise": 0.25,
        "devices": 8,
    }
    assert RELEASED.keys() - given.keys() == {"channels"}
    documented = re.findall(r"`(--[\w-]+)", (ROOT / "docs" / "tasks.md").read_text())
    assert set(re.findall(r"--[\w-]+", words)) <= set(documented)


class Editor:
    """Talks to pyright's language server about one file, as an editor does."""

    def __init__(self, server, path, text):
        self._server, self._document = server, {"uri": path.as_uri()}
        folder = {"uri": path.parent.as_uri(), "name": "scripts"}
        self.ask("initialize", workspaceFolders=[folder], capabilities={})
        self._send(method="initialized", params={})
        opened = self._document | {"languageId": "python", "version": 1, "text": text}
        self._send(method="textDocument/didOpen", params={"textDocument": opened})

    def ask(self, method, **params):
        self._send(id=method, method=method, params=params)
        return self.wait_for(id=method)["result"]

    def ask_at(self, what, line, character):
        position = {"line": line, "character": character}
        return self.ask(f"textDocument/{what}", textDocument=self._document, position=position)

    def wait_for(self, **wanted):
        while True:
            size = int(self._server.stdout.readline().split()[1])
            self._server.stdout.readline()
            message = json.loads(self._server.stdout.read(size))
            if wanted.items() <= message.items():
                return message

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._server.stdin.write(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        self._server.stdin.flush()


@pytest.mark.slow
def test_an_editor_completes_describes_and_checks_every_option(tmp_path):
    lines = [
        "import batchstudio as bs",
        "bs.Simulation()",
        "bs.Simulation('arm', num_envs=2, policy=lambda obs, rng: obs).step(3)",
        "bs.Simulation('arm', num_env=2)",
        "bs.Simulation('arm', num_envs='2')",
        "bs.Simulation('arm', 'mjx')",
    ]
    config = {"extraPaths": [os.path.relpath(ROOT, tmp_path)]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(config))
    programs = pathlib.Path(sys.executable).parent
    # Otherwise, the launcher looks for a newer version of itself on the network.
    environment = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}
    with subprocess.Popen(
        [programs / "pyright-langserver", "--stdio"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
    ) as server:
        editor = Editor(server, tmp_path / "script.py", "\n".join(lines))
        faults = editor.wait_for(method="textDocument/publishDiagnostics")["params"]["diagnostics"]
        inside = 1, len("bs.Simulation(")
        offered = [each["label"] for each in editor.ask_at("completion", *inside)["items"]]
        (signature,) = editor.ask_at("signatureHelp", *inside)["signatures"]
    assert [each["range"]["start"]["line"] for each in faults] == [3, 4, 5]
    assert {label[:-1] for label in offered if label.endswith("=")} == RELEASED.keys()
    assert signature["label"].endswith("-> Simulation")
    described = re.findall(r"^    (\w+): \S", signature["documentation"]["value"], re.M)
    assert sorted(described) == sorted(RELEASED)
