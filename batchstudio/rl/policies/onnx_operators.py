"""The ONNX operators that exported policies use, as JAX functions.

Each takes a node's inputs in their order, with None for one that is left out, and its attributes by
name. Where a later opset has made an attribute an input, one parameter takes either.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import onnx

Value = jax.Array | np.ndarray
Indices = Value | Sequence[int]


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

DEFAULTS = {
    "direction": b"forward",
    "layout": 0,
    "input_forget": 0,
    "noop_with_empty_axes": 0,
    "activations": [b"Sigmoid", b"Tanh", b"Tanh"],
}
"""The attributes that the operators support only with these values, which are ONNX's defaults."""
