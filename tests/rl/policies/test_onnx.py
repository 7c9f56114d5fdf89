"""Files that PyTorch and RSL-RL's exporter write, against onnxruntime."""

import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest

import batchstudio as bs
from batchstudio.viewer.events import CompareEvent
from tests.rl.policies.test_checkpoints import Drifting
from tests.support import compiles
from tests.support.running import ROOT

pytestmark = pytest.mark.slow

LENGTH = 6


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("onnx")
    python = ROOT / ".venv" / "probe-3.11" / "bin" / "python"
    subprocess.run([python, "-P", ROOT / "tests/support/onnx_exports.py", folder], check=True)
    return folder


class Fixed(Drifting):
    """Each episode starts with the same observation, so that the reference can start there too."""

    def reset(self, rng):
        return super().reset(rng)._replace(obs=np.float32([0.3, -0.2, 0.1, 0.5]))

    def step(self, state, action):
        return super().step(state, action)._replace(reward=action[0])


class Keyed(Fixed):
    def reset(self, rng):
        state = super().reset(rng)
        return state._replace(
            obs={"small": state.obs[:2], "state": state.obs, "critic": -state.obs}
        )

    def step(self, state, action):
        return state


def episode_of(path, sign=1):
    """Returns the actions that onnxruntime gives in one episode of `Fixed`."""
    session = onnxruntime.InferenceSession(path)
    inputs = {each.name: np.zeros(each.shape, np.float32) for each in session.get_inputs()}
    inputs["obs"][:], actions = sign * np.float32([0.3, -0.2, 0.1, 0.5]), []
    for _ in range(LENGTH):
        action, *memory = session.run(None, inputs)
        inputs = dict(zip(inputs, [0.9 * inputs["obs"] + 0.1 * action, *memory], strict=True))
        actions.append(action.item())
    return actions


@pytest.mark.parametrize(
    "name",
    [
        *(f"{kind}_{way}" for kind in ("mlp", "lstm", "gru") for way in ("traced", "dynamo")),
        "opset11",
        "activations",
        "window",
        "unrolled",
        "rnn",
        *(f"{way}_{kind}Cell" for way in ("window", "remembering") for kind in ("LSTM", "GRU")),
        "gated",
    ],
)
def test_it_acts_as_onnxruntime_does_and_forgets_with_each_episode(exports, name):
    path = exports / f"{name}.onnx"
    sim = bs.Simulation(Fixed(), policy=str(path), num_envs=2, episode_length=LENGTH)
    sim.step(2 * LENGTH)
    expected = episode_of(path)
    assert np.ptp(expected) > 1e-4
    np.testing.assert_allclose(sim.history.read("action", 1)[1:, 0, 0], 2 * expected, atol=1e-5)


def test_of_a_dict_it_takes_the_observation_that_fits_and_asks_where_several_do(exports):
    path = exports / "mlp_traced.onnx"
    with pytest.raises(bs.Error, match=r"critic, state\. Name one with --policy-obs"):
        bs.Simulation(Keyed(), policy=path)
    with pytest.raises(bs.Error, match="takes 4 observations, but this task's small has 2"):
        bs.Simulation(Keyed(), policy=path, policy_obs="small")
    sim = bs.Simulation(Keyed(), policy=path, policy_obs="critic", num_envs=1)
    sim.step(1)
    assert sim.history.read("action")[1].item() == pytest.approx(episode_of(path, -1)[0], abs=1e-5)


def test_a_folder_switches_and_is_compared_without_a_compile(exports, show):
    old, new = (exports / "series" / f"model_{step}.onnx" for step in (50, 100))
    sim = bs.Simulation(
        Fixed(), policy=exports / "series", num_envs=3, episode_length=LENGTH, history=0.24
    )
    sim.step(LENGTH)
    with compiles.counted() as compiled:
        sim.load_checkpoint(old)
        sim.step(LENGTH)
        sim.wait()
    expected = [*episode_of(new), *episode_of(old)]
    np.testing.assert_allclose(sim.history.read("action", 0)[1:, 0, 0], expected, atol=1e-5)
    assert compiled == []
    with pytest.raises(bs.Error, match="has another network"):
        sim.load_checkpoint(exports / "gru_traced.onnx")

    window = show(sim)
    window.until(lambda: window.controls.checkpoints and window.controls.checkpoints.current == new)
    assert window.controls.checkpoints.offered == (old, new)
    window.controls.choose_checkpoint(CompareEvent(old))
    window.until(lambda: window.controls and window.report.comparison)
    change = np.mean(episode_of(old)) - np.mean(episode_of(new))
    assert window.report.comparison.reward.difference == pytest.approx(change, abs=1e-5)
    window.controls.go_back()
    window.agree()
    window.until(lambda: window.controls and window.controls.store is sim.history.store)


def test_a_file_that_cannot_be_run_is_refused_with_the_cause(exports, tmp_path):
    (tmp_path / "cut.onnx").write_bytes((exports / "mlp_traced.onnx").read_bytes()[:900])
    (tmp_path / "empty.onnx").touch()
    for path, message in {
        exports / "unknown.onnx": "uses the ONNX operator CumSum",
        tmp_path / "cut.onnx": "is cut off",
        tmp_path / "empty.onnx": "is empty",
        "absent.onnx": "does not exist",
    }.items():
        with pytest.raises(bs.Error, match=message):
            bs.Simulation(Fixed(), policy=path)
    with pytest.warns(UserWarning, match="are not finite, with NaN or infinity in 2"):
        bs.Simulation(Fixed(), policy=exports / "nan.onnx", num_envs=1)


@pytest.mark.parametrize(
    "name",
    [
        "forgetful_LSTM",
        "forgetful_GRU",
        "forgetful_RNN",
        "buffered_LSTM",
        "buffered_LSTMCell",
        "buffered_GRUCell",
    ],
)
def test_a_recurrent_layer_with_no_memory_input_is_refused(exports, name):
    layer = name.partition("_")[2]
    with pytest.raises(bs.Error, match=f"The {layer} layer of .* has no input for its memory"):
        bs.Simulation(Fixed(), policy=exports / f"{name}.onnx")


def test_a_file_of_pytorchs_is_named_for_what_it_is(exports, tmp_path):
    shutil.copy(exports / "script.pt", tmp_path / "renamed.onnx")
    (tmp_path / "notes.pt").write_text("Not weights.")
    for path, message in {
        exports / "script.pt": r"is a TorchScript file.*torch\.jit\.load",
        tmp_path / "renamed.onnx": "is a TorchScript file",
        exports / "program.pt2": r"is a file of torch\.export",
        exports / "run/model_9.pt": "is a checkpoint of RSL-RL's.*export_policy_to_onnx",
        exports / "run": r"model_10\.pt is a checkpoint of RSL-RL's",
        exports / "old.pt": "is a checkpoint of RSL-RL's",
        exports / "series/weights.pth": r"is a file of torch\.save.*If .*model_100\.onnx is",
        tmp_path / "notes.pt": r"A policy in one file must be an \.onnx",
        "absent.pt": "does not exist",
    }.items():
        with pytest.raises(bs.Error, match=message):
            bs.Simulation(Fixed(), policy=path)


def test_a_folder_whose_newest_file_is_unfinished_starts_with_the_one_before(exports, tmp_path):
    whole = (exports / "mlp_traced.onnx").read_bytes()
    (tmp_path / "model_9.onnx").write_bytes(whole)
    (tmp_path / "model_10.onnx").write_bytes(whole[:900])
    with pytest.warns(UserWarning, match=r"model_9\.onnx is used instead"):
        sim = bs.Simulation(Fixed(), policy=tmp_path, num_envs=1)
    sim.step(1)
    expected = episode_of(tmp_path / "model_9.onnx")[0]
    assert sim.history.read("action")[1].item() == pytest.approx(expected, abs=1e-5)
