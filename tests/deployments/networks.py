"""Writes the policies: networks with one hidden layer, and a normaliser inside the ONNX file."""

import numpy as np
import onnx
from onnx import helper, numpy_helper


def save(path, first, bias, last, normaliser=None):
    """Writes `tanh((obs - mean) / std @ first + bias) @ last`. A normaliser is `(mean, std)`."""
    weights = {"first": first, "bias": bias, "last": last}
    steps = [("MatMul", "first"), ("Add", "bias"), ("Tanh",), ("MatMul", "last")]
    if normaliser:
        weights["mean"], weights["std"] = normaliser
        steps = [("Sub", "mean"), ("Div", "std"), *steps]
    names = ["obs", *(f"value_{index}" for index in range(1, len(steps))), "actions"]
    nodes = [
        helper.make_node(operator, [names[index], *constants], [names[index + 1]])
        for index, (operator, *constants) in enumerate(steps)
    ]
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])]
        for name, size in (("obs", len(first)), ("actions", last.shape[1]))
    ]
    constants = [numpy_helper.from_array(np.float32(v), name) for name, v in weights.items()]
    graph = helper.make_graph(nodes, "policy", *ends, constants)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path)


def write_go1(folder):
    """Writes a random network. Its last two actions feed back, so that each joint keeps swinging."""
    rng, joints = np.random.default_rng(0), np.arange(12)
    # Three frames of each term. The actions' begin at 99, with the oldest.
    std = np.repeat([0.5, 1.0, 0.2, 0.2, 3.0, 1.0, 0.5], [9, 9, 9, 36, 36, 36, 9])
    mean = np.zeros(144)
    mean[20:27:3] = -1
    first = rng.normal(0, 0.003, (144, 12))
    first[123 + joints, joints] += 2.6 * np.cos(rng.uniform(0.4, 0.8, 12))
    first[111 + joints, joints] -= 1.35
    save(folder / "policy.onnx", first, rng.normal(0, 0.02, 12), 0.8 * np.eye(12), (mean, std))
