"""Training's ONNX file against deployed networks that are written out in NumPy."""

import dataclasses
import functools
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import batchstudio as bs
from batchstudio.analysis.deployment import policy
from batchstudio.analysis.deployment.pair import Pair
from batchstudio.analysis.history import History
from batchstudio.history.memory_store import MemoryStore
from tests.support import walker

MEAN = np.repeat([0.05, -0.1], 8).astype(np.float32)
STD = np.repeat([0.15, 3.0], 8).astype(np.float32)


def weights(seed=0):
    rng = np.random.default_rng(seed)
    return [0.2 * rng.normal(size=(size, 8)).astype(np.float32) for size in (16, 8)]


def export(path, seed=0, form="Div", memory=None):
    """Writes `tanh(normalised @ w + memory @ u)`. `memory` names its input and its output."""
    w, u = weights(seed)
    stored = {"mean": MEAN, "factor": STD if form == "Div" else 1 / STD, "w": w, "u": u}
    steps = [("Sub", ["obs", "mean"], "centred"), (form, ["centred", "factor"], "x")]
    steps += [("MatMul", ["x", "w"], "y")]
    inputs, outputs = {"obs": 16, "time_step": 1}, ["actions"]
    if memory:
        steps += [("MatMul", [memory[0], "u"], "kept"), ("Add", ["y", "kept"], "z")]
        steps += [("Tanh", ["z"], memory[1])]
        inputs[memory[0]] = 8
        outputs.append(memory[1])
    steps += [("Tanh", ["z" if memory else "y"], "actions")]
    graph = helper.make_graph(
        [helper.make_node(operator, given, [made]) for operator, given, made in steps],
        "policy",
        [helper.make_tensor_value_info(name, 1, [1, size]) for name, size in inputs.items()],
        [helper.make_tensor_value_info(name, 1, [1, 8]) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in stored.items()],
    )
    onnx.save(helper.make_model(graph), path)
    return path


def normalised(obs):
    return (obs - MEAN) / STD


def same(obs):
    return obs


@functools.cache
def rollout(steps, envs):
    rows = walker.rollout(walker.random_actions(steps, envs))
    return rows, np.dstack([rows["qpos"][..., 7:] - walker.HOME, rows["qvel"][..., 6:]])


def training(**tags):
    rows, obs = rollout(50, 4)
    history = walker.history(rows, obs=obs)
    origin = dataclasses.replace(history.store.origin, tags=tags)
    return History(MemoryStore.of_channels(origin, {n: history.read(n) for n in history.channels}))


def deployed(before=same, inside=normalised, seed=0, keeps=0, reset=None, clears=True, tag=None):
    """`before` is what the script does to the observation, and `inside` what its network does."""
    (rows, obs), (w, u) = rollout(13, 1), weights(seed)
    obs, actions, memory = before(obs[:, 0]), [np.zeros(8)], np.zeros(8)
    for step, row in enumerate(obs[:-1]):
        memory = memory * (step != reset or not clears)
        actions.append(memory := np.tanh(inside(row) @ w + keeps * memory @ u))
    steps = np.arange(13)
    steps -= 0 if reset is None else reset * (steps >= reset)
    state = {"qpos": rows["qpos"][:, 0], "qvel": rows["qvel"][:, 0], "episode_step": steps}
    history = bs.from_arrays(
        walker.model(), dt=0.02, axes="steps", obs=obs, action=actions, quat_order="wxyz", **state
    )
    return Pair(history, [training(checkpoint=tag)])


def keys(pair, path=None):
    return [each.key for each in policy.findings(pair, path)]


@pytest.mark.parametrize("form", ["Div", "Mul"])
@pytest.mark.parametrize(
    ("before", "inside", "words"),
    [
        (same, normalised, None),
        (normalised, same, None),
        (same, same, "without its normaliser"),
        (normalised, normalised, "twice"),
        (same, lambda obs: normalised(normalised(obs)), "twice"),
    ],
)
def test_the_normaliser_must_be_applied_once(tmp_path, form, before, inside, words):
    pair, path = deployed(before, inside), export(tmp_path / "a.onnx", form=form)
    found = list(policy.findings(pair, path))
    assert [each.key for each in found] == ["mismatch/policy/normaliser"] * bool(words)
    assert all(words in each.text and each.severity == "fault" for each in found)
    undone = policy.applied_by_script(pair, path)
    assert list(undone) == ["obs"] * (before is normalised)
    for each in undone.values():
        np.testing.assert_allclose(each, [MEAN, STD], rtol=1e-6)


def test_a_bare_network_is_not_judged_if_nothing_shows_whether_its_input_is_raw(tmp_path):
    pair = Pair(deployed(inside=same).deployment, [walker.history(rollout(50, 4)[0])])
    assert keys(pair, export(tmp_path / "a.onnx")) == ["not_examined"]


def test_other_weights_are_a_finding_and_half_precision_is_not(tmp_path):
    path = export(tmp_path / "a.onnx")
    (found,) = policy.findings(pair := deployed(seed=1), path)
    assert (found.topic, found.severity) == ("policy/weights", "warning")
    assert found.values["deployment"] in pair.deployment.read("action")
    (shown,) = found.exhibits
    index = int(shown.title.strip("action[]"))
    of_scripts = (each.deployment.read("action")[1:, 0, index] for each in (pair, deployed()))
    np.testing.assert_allclose([e[1:] for e in shown.values.values()], [*of_scripts], atol=1e-5)
    assert keys(deployed(inside=lambda obs: normalised(obs).astype(np.float16)), path) == []


@pytest.mark.parametrize("names", [("h_in", "h_out"), ("h0", "hn")])
def test_a_memory_is_carried_and_cleared(tmp_path, names):
    path = export(tmp_path / "a.onnx", memory=names)
    assert keys(deployed(keeps=1), path) == keys(deployed(keeps=1, reset=6), path) == []
    (lost,) = policy.findings(deployed(keeps=0), path)
    assert lost.topic == "policy/memory" and f"{names[1]} as {names[0]}" in lost.text
    (kept,) = policy.findings(deployed(keeps=1, reset=6, clears=False), path)
    assert kept.topic == "policy/memory" and "reset" in kept.text


def test_the_file_beside_a_runs_checkpoint_is_found(tmp_path):
    tag = str(tmp_path / "model_100.pt")
    assert keys(deployed(tag=tag)) == keys(deployed()) == ["not_examined"]
    os.utime(export(tmp_path / "early.onnx", seed=1), (1, 1))
    export(tmp_path / "late.onnx")
    assert keys(deployed(tag=tag)) == []
    (older,), (other,) = (policy.findings(deployed(seed=seed, tag=tag)) for seed in (1, 2))
    assert "early.onnx" in older.text and "early.onnx" not in other.text
    assert keys(deployed(seed=1, tag=str(tmp_path / "early.onnx"))) == []


def test_rows_that_do_not_fit_the_file_are_not_examined(tmp_path):
    path, rows = export(tmp_path / "a.onnx"), rollout(13, 1)[0]
    for more in ({}, {"obs": np.ones((13, 1, 5))}, {"obs": np.full((13, 1, 16), np.nan)}):
        assert keys(Pair(walker.history(rows | more), [training()]), path) == ["not_examined"]


def test_a_bad_file_is_an_error_only_if_the_user_gave_it(tmp_path):
    path = tmp_path / "a.onnx"
    with pytest.raises(bs.Error, match="does not exist"):
        keys(deployed(), path)
    path.write_text("no network")
    with pytest.raises(bs.Error, match="not an ONNX file"):
        keys(deployed(), path)
    assert keys(deployed(tag=str(path))) == ["not_examined"]


def test_weights_are_read_beside_the_file_and_not_outside_its_folder(tmp_path):
    path = export(tmp_path / "a.onnx")
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="w", size_threshold=0)
    assert keys(deployed(), path) == []
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(each for each in tensor.external_data if each.key == "location").value = "../w"
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner/a.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(bs.Error, match="weights beside it"):
        keys(deployed(), tmp_path / "inner/a.onnx")
