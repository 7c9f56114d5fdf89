"""Reads an ONNX file, and runs its graph in JAX with the weights as an argument.

An operator takes a node's inputs in their order, with None for one that is left out, and its
attributes by name. Where a later opset has made an attribute an input, one parameter takes either.
"""

import functools
import inspect
import itertools
import pathlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from onnx import numpy_helper

from batchstudio import errors
from batchstudio.base import validation

Value = jax.Array | np.ndarray
Indices = Value | Sequence[int]

_DEFAULTS = {
    "direction": b"forward",
    "layout": 0,
    "input_forget": 0,
    "noop_with_empty_axes": 0,
    "activations": [b"Sigmoid", b"Tanh", b"Tanh"],
}
"""The attributes that the operators support only with these values, which are ONNX's defaults."""

_MAX_BYTES = 1 << 30
# Where each recurrent operator has its initial state among its inputs.
_STATE_INPUTS = {"LSTM": (5, 6), "GRU": (5,), "RNN": (5,)}
# PyTorch writes a cell as plain arithmetic. A pattern is an operator and then its inputs' patterns,
# or only an operator, or "state" for the old state.
_Pattern = str | tuple["_Pattern", ...]
_NEXT_C = ("Add", ("Mul", "Sigmoid", "state"), ("Mul", "Sigmoid", "Tanh"))
_NEW_GATE = ("Tanh", ("Add", "Split", ("Mul", "Split", "Sigmoid")))
_CELLS: dict[str, _Pattern] = {
    "LSTMCell": ("Mul", "Sigmoid", ("Tanh", _NEXT_C)),
    "GRUCell": ("Add", ("Mul", ("Sub", "state", "Tanh"), "Sigmoid"), _NEW_GATE),
}


class _Node(NamedTuple):
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, object]


class Graph:
    """The part of an ONNX model that gives the action and the next memory.

    Attributes:
        obs: The shape of each input that is an observation. An axis of no fixed size has 1.
        memory: The same for each input `X_in` that has an output `X_out`.
        weights: The constants that are floats, in the order of their first use.
        metadata: What the exporter has noted in the file.
    """

    def __init__(self, path: pathlib.Path) -> None:
        model = _read(path)
        graph, self._path = model.graph, path
        self.metadata = {each.key: each.value for each in model.metadata_props}
        stored = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        inputs = {each.name: _shape(each) for each in graph.input if each.name not in stored}
        outputs = [each.name for each in graph.output]
        self.memory = {
            n: shape for n, shape in inputs.items() if n != _next(n) and _next(n) in outputs
        }
        others = [name for name in outputs if name not in map(_next, self.memory)]
        if not others:
            raise errors.Error(f"{path} has no output for the action.")
        action = next((name for name in others if "action" in name), others[0])
        self._outputs = [action, *map(_next, self.memory)]
        self._nodes: list[_Node] = []
        # mjlab's files also give a reference motion, from an input that the action does not need.
        for node in _needed(graph.node, self._outputs):
            if node.op_type == "Constant":
                stored[node.output[0]] = np.asarray(_attribute(node.attribute[0]))
            else:
                self._nodes.append(_checked(node, path))
        used = dict.fromkeys([*(name for node in self._nodes for name in node.inputs), action])
        self.obs = {n: shape for n, shape in inputs.items() if n in used and n not in self.memory}
        constants = {name: stored[name] for name in used if name in stored}
        self._whole_numbers = {n: v for n, v in constants.items() if v.dtype.kind != "f"}
        self._weight_names = [name for name in constants if name not in self._whole_numbers]
        self.weights = [constants[name] for name in self._weight_names]
        self._stateless_layers = _stateless_layers(self._nodes, inputs)

    def learnt_weights(self) -> list[np.ndarray]:
        """Returns the weights without limits and masks, which may well be infinite."""
        limiting = ("Clip", "Greater", "Max", "Min", "Where")
        bounds = {name for node in self._nodes if node.operator in limiting for name in node.inputs}
        return [
            w
            for name, w in zip(self._weight_names, self.weights, strict=True)
            if name not in bounds
        ]

    def signature(self) -> object:
        """Returns what two files must share for one compiled program to serve both.

        An exporter may name the same values differently each time, so they go by their order.
        """
        numbers: dict[str, int] = {}
        wiring = [
            (
                node.operator,
                [numbers.setdefault(name, len(numbers)) for name in (*node.inputs, *node.outputs)],
                repr(sorted(node.attributes.items())),
            )
            for node in self._nodes
        ]
        fixed = [each.tolist() for each in self._whole_numbers.values()]
        return wiring, fixed, [w.shape for w in self.weights], self.obs, self.memory

    def run(self, weights: Sequence[Value], inputs: Mapping[str, Value]) -> list[Value]:
        """Returns the action, and then each part of the next memory."""
        values = {"": None, **self._whole_numbers, **inputs}
        values |= zip(self._weight_names, weights, strict=True)
        # Shapes and indices are computed in the graph too, and must be known while it is traced.
        with jax.ensure_compile_time_eval():
            for node in self._nodes:
                given = [values[name] for name in node.inputs]
                # A layer that runs over a window of observations needs no memory.
                layer = self._stateless_layers.get(node.outputs[-1])
                if layer and (layer in _CELLS or len(given[0]) == 1):
                    raise errors.Error(
                        f"The {layer} layer of {self._path} has no input for its memory, "
                        "so it would forget everything at each step, and act as another policy. "
                        "Export it with its state as inputs and outputs, such as h_in and h_out, "
                        "as RSL-RL's export_policy_to_onnx does."
                    )
                found = OPERATORS[node.operator](*given, **node.attributes)
                results = found if isinstance(found, tuple) else (found,)
                values |= {name: v for name, v in zip(node.outputs, results, strict=False) if name}
        return [values[name] for name in self._outputs]


def _read(path: pathlib.Path) -> onnx.ModelProto:
    validation.check_file("The policy", path)
    if path.stat().st_size > _MAX_BYTES:
        raise errors.Error(f"{path} is larger than 1 GiB, which is too large for a policy.")
    try:
        model = onnx.load(path, format="protobuf")
    except Exception as error:
        raise errors.Error(
            f"{path} is cut off, is not an ONNX file, or lacks the file of weights beside it. "
            f"{errors.describe(error)}"
        ) from error
    if not model.graph.output:
        raise errors.Error(f"{path} is empty or cut off. Copy it again.")
    return model


def _stateless_layers(nodes: Sequence[_Node], inputs: Iterable[str]) -> dict[str, str]:
    """Finds the recurrent layers that start from a fixed state, and hand theirs to no other.

    Returns:
        The kind of each, by the name of its last output.
    """
    makers = {name: node for node in nodes for name in node.outputs}
    # The values that each value is computed from. PyTorch shapes its zeros after the observation,
    # so a value's shape does not count.
    sources = {name: {name} for name in inputs}
    given, handed_on, fixed = set(sources), set(), []
    for node in nodes:
        reads = [] if node.operator == "Shape" else node.inputs
        origins = set().union(*(sources.get(name, ()) for name in reads))
        sources |= {name: origins | {name} for name in node.outputs if name}
        places = _STATE_INPUTS.get(node.operator, ())
        states = [(node.operator, node.inputs[p] if p < len(node.inputs) else "") for p in places]
        for cell, pattern in _CELLS.items():
            states += [(cell, name) for name in _match(pattern, node.outputs[0], makers) or ()]
        for layer, name in states:
            state = sources.get(name, set())
            # An LSTM's cell hands on its output too, which the next one reads through its gates.
            handed_on |= origins if layer == "LSTMCell" else state
            if not state & given:
                fixed.append((layer, node.outputs))
    return {outputs[-1]: layer for layer, outputs in fixed if handed_on.isdisjoint(outputs)}


def _match(pattern: _Pattern, name: str, makers: Mapping[str, _Node]) -> list[str] | None:
    """Returns the names that stand for "state" if a value is computed by a pattern, else None."""
    if pattern == "state":
        return [name]
    operator, *parts = (pattern,) if isinstance(pattern, str) else pattern
    if name not in makers or makers[name].operator != operator:
        return None
    for inputs in itertools.permutations(makers[name].inputs, len(parts)):
        found = [_match(part, each, makers) for part, each in zip(parts, inputs, strict=True)]
        if None not in found:
            return [state for each in found for state in each or ()]
    return None


def _next(name: str) -> str:
    """Returns the name of the output that an input of the memory takes in the next step."""
    return name.removesuffix("_in") + "_out" if name.endswith("_in") else name


def _shape(value: onnx.ValueInfoProto) -> tuple[int, ...]:
    return tuple(max(axis.dim_value, 1) for axis in value.type.tensor_type.shape.dim)


def _needed(nodes: Sequence[onnx.NodeProto], outputs: Sequence[str]) -> list[onnx.NodeProto]:
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if wanted.intersection(filter(None, node.output)):
            wanted.update(node.input)
            kept.append(node)
    return kept[::-1]


def _attribute(stored: onnx.AttributeProto) -> object:
    value = onnx.helper.get_attribute_value(stored)
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _checked(node: onnx.NodeProto, path: pathlib.Path) -> _Node:
    """Returns a node as we run it. Raises `Error` for an operator or a use of one that we lack."""
    name, inputs = node.op_type, list(node.input)
    fix = "Give the network as a JAX function instead: --policy file.py:function."
    if node.domain not in ("", "ai.onnx") or name not in OPERATORS:
        raise errors.Error(f"{path} uses the ONNX operator {name}, which batchstudio lacks. {fix}")
    attributes = {each.name: _attribute(each) for each in node.attribute}
    for key, default in _DEFAULTS.items():
        # A GRU has only the first two of an LSTM's activations, and an RNN only the last.
        if attributes.get(key) in (default, [b"Sigmoid", b"Tanh"], [b"Tanh"]):
            del attributes[key]
    if name == "Split":
        attributes["num_outputs"] = len(node.output)
    while inputs and not inputs[-1]:
        inputs.pop()
    try:
        inspect.signature(OPERATORS[name]).bind(*inputs, **attributes)
    except TypeError as error:
        raise errors.Error(
            f"{path} uses the ONNX operator {name} in a way that batchstudio lacks: {error}. {fix}"
        ) from error
    return _Node(name, inputs, list(node.output), attributes)


def _gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    product = alpha * jnp.matmul(a.T if transA else a, b.T if transB else b)
    return product if c is None else product + beta * c


def _divide(a: Value, b: Value) -> Value:
    return jnp.divide(a, b) if jnp.issubdtype(a.dtype, jnp.floating) else jax.lax.div(a, b)


def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    **_: int,
) -> Value:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - x.mean(axes, keepdims=True)
    normalised = centred / jnp.sqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)
    return normalised * scale + (0 if bias is None else bias)


def _ints(indices: Indices) -> tuple[int, ...]:
    return tuple(np.asarray(indices).ravel().tolist())


def _reshape(x: Value, shape: Indices, allowzero: int = 0) -> Value:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_ints(shape))])


def _split(
    x: Value, split: Indices | None = None, axis: int = 0, num_outputs: int = 1
) -> tuple[Value, ...]:
    sizes = [-(-x.shape[axis] // num_outputs)] * num_outputs if split is None else _ints(split)
    return tuple(jnp.split(x, np.cumsum(sizes)[:-1], axis))


def _slice(
    x: Value,
    starts: Indices,
    ends: Indices,
    axes: Indices | None = None,
    steps: Indices | None = None,
) -> Value:
    count, index = len(_ints(starts)), [slice(None)] * x.ndim
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    for axis, *bounds in zip(*map(_ints, (axes, starts, ends, steps)), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def _recur(
    cell: Callable[[Value, Value, Sequence[Value]], Sequence[Value]],
    x: Value,
    weights: tuple[Value, Value, Value | None],
    initial: Sequence[Value | None],
) -> tuple[Value, ...]:
    """Runs one layer over `[steps, batch, size]`. `cell` gets both products, and the state."""
    w, r, b = weights
    w_bias, r_bias = (0, 0) if b is None else jnp.split(b[0], 2)
    zeros = jnp.zeros((x.shape[1], r.shape[2]), x.dtype)
    state, outputs = [zeros if each is None else each[0] for each in initial], []
    for row in x:
        state = cell(jnp.matmul(row, w[0].T) + w_bias, jnp.matmul(state[0], r[0].T) + r_bias, state)
        outputs.append(state[0])
    return jnp.stack(outputs)[:, None], *(each[None] for each in state)


def _lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: None = None,
    h: Value | None = None,
    c: Value | None = None,
    *,
    hidden_size: int,
) -> tuple[Value, ...]:
    def cell(from_x: Value, from_h: Value, state: Sequence[Value]) -> Sequence[Value]:
        enter, output, forget, candidate = jnp.split(from_x + from_h, 4, axis=1)
        kept = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(enter) * jnp.tanh(candidate)
        return jax.nn.sigmoid(output) * jnp.tanh(kept), kept

    return _recur(cell, x, (w, r, b), (h, c))


def _gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: None = None,
    h: Value | None = None,
    *,
    hidden_size: int,
    linear_before_reset: int = 0,
) -> tuple[Value, ...]:
    def cell(from_x: Value, from_h: Value, state: Sequence[Value]) -> Sequence[Value]:
        gates = 2 * hidden_size
        update, reset = jnp.split(jax.nn.sigmoid((from_x + from_h)[:, :gates]), 2, axis=1)
        recalled = reset * from_h[:, gates:]
        if not linear_before_reset:
            bias = 0 if b is None else b[0, -hidden_size:]
            recalled = jnp.matmul(reset * state[0], r[0, gates:].T) + bias
        return [(1 - update) * jnp.tanh(from_x[:, gates:] + recalled) + update * state[0]]

    return _recur(cell, x, (w, r, b), (h,))


def _rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: None = None,
    h: Value | None = None,
    *,
    hidden_size: int,
) -> tuple[Value, ...]:
    return _recur(lambda from_x, from_h, _: [jnp.tanh(from_x + from_h)], x, (w, r, b), (h,))


OPERATORS: dict[str, Callable[..., Value | tuple[Value, ...]]] = {
    "Abs": jnp.abs,
    "Add": jnp.add,
    "Cast": lambda x, to, **_: x.astype(
        jax.dtypes.canonicalize_dtype(onnx.helper.tensor_dtype_to_np_dtype(to))
    ),
    "CastLike": lambda x, like, **_: x.astype(like.dtype),
    "Clip": lambda x, min=None, max=None: jnp.clip(x, min, max),
    "Concat": lambda *parts, axis: jnp.concatenate(parts, axis),
    "ConstantOfShape": lambda shape, value=0.0: jnp.full(_ints(shape), np.asarray(value).item()),
    "Div": _divide,
    "Elu": lambda x, alpha=1.0: jax.nn.elu(x, alpha),
    "Erf": jax.lax.erf,
    "Exp": jnp.exp,
    "Expand": lambda x, shape: jnp.broadcast_to(x, np.broadcast_shapes(x.shape, _ints(shape))),
    "Flatten": lambda x, axis=1: x.reshape(np.prod(x.shape[:axis], dtype=int), -1),
    "GRU": _gru,
    "Gather": lambda x, indices, axis=0: jnp.take(x, indices, axis),
    "Gelu": lambda x, approximate=b"none": jax.nn.gelu(x, approximate == b"tanh"),
    "Gemm": _gemm,
    "Greater": jnp.greater,
    "Identity": lambda x: x,
    "LSTM": _lstm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: jax.nn.leaky_relu(x, alpha),
    "Log": jnp.log,
    "MatMul": jnp.matmul,
    "Max": lambda *each: functools.reduce(jnp.maximum, each),
    "Min": lambda *each: functools.reduce(jnp.minimum, each),
    "Mish": jax.nn.mish,
    "Mul": jnp.multiply,
    "Neg": jnp.negative,
    "Pow": jnp.power,
    "RNN": _rnn,
    "Reciprocal": jnp.reciprocal,
    "ReduceMean": lambda x, axes=None, keepdims=1: jnp.mean(
        x, None if axes is None else _ints(axes), keepdims=bool(keepdims)
    ),
    "Relu": jax.nn.relu,
    "Reshape": _reshape,
    "Selu": lambda x, alpha=1.6732632, gamma=1.0507010: gamma * jax.nn.elu(x, alpha),
    "Celu": lambda x, alpha=1.0: jax.nn.celu(x, alpha),
    "Shape": lambda x, start=0, end=None: np.array(x.shape[start:end]),
    "Sigmoid": jax.nn.sigmoid,
    "Slice": _slice,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
    "Split": _split,
    "Sqrt": jnp.sqrt,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else _ints(axes)),
    "Sub": jnp.subtract,
    "Tanh": jnp.tanh,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Unsqueeze": lambda x, axes: jnp.expand_dims(x, _ints(axes)),
    "Where": jnp.where,
}
