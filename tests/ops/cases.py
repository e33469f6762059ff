"""One call of each op, for the tests that apply to all of them."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.support import normal


def _tree(x):
    return {"matrix": x, "rows": [x[:, 0], None]}


def _lstm(ops, x):
    w, r = (0.3 * normal(2, 4, size, 5, dtype=x.dtype) for size in (2, 5))
    peepholes = normal(2, 3, 5, dtype=x.dtype)
    options = {"direction": "bidirectional", "batch_first": True, "peepholes": peepholes}
    return ops.lstm(x[:, :6].reshape(len(x), 3, 2), w, r, lengths=(x[:, 0] > 0) + 2, **options)


def _transform(ops, x):
    if ops is not jaxops:
        return ops.clip_by_global_norm(_tree(x), 2.0)[0]
    transform = ops.transforms.clip_by_global_norm(2.0, stats=True)
    return transform.update(_tree(x), transform.init(_tree(x)))[0]


# Each takes `jaxops` or `jaxops.reference`, and an array like `example()`.
CALLS = {
    "global_norm": lambda ops, x: ops.global_norm(_tree(x)),
    "clip_by_global_norm": lambda ops, x: ops.clip_by_global_norm(_tree(x), 2.0),
    "transform": _transform,
    "clamp": lambda ops, x: ops.clamp(x, -0.5, x[:, :1]),
    "top_k": lambda ops, x: ops.top_k(x, 3),
    "top_k_indices": lambda ops, x: ops.top_k_indices(x, 2, axis=0, largest=False),
    "top_k_values": lambda ops, x: ops.top_k_values(x, np.array([[5, 0]], np.int32)),
    "nonzero": lambda ops, x: ops.nonzero(x * (x > 2).astype(x.dtype), size=70),
    "lstm": _lstm,
}


def example(dtype=jnp.float32, seed=0):
    """Its rows are long enough for top-k to search them by blocks, with a ragged end."""
    return normal(8, 300, dtype=dtype, seed=seed)


def assert_same(actual, expected, *, ulps=0, floor=0.0):
    """Equal structures, shapes and dtypes. Floats may differ by `ulps` of `abs(x) + floor`."""

    def check(actual, expected):
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if not jnp.issubdtype(actual.dtype, jnp.inexact):
            return np.testing.assert_array_equal(actual, expected)
        rtol = ulps * float(jnp.finfo(actual.dtype).eps)
        with np.errstate(invalid="ignore"):
            wide = [a.astype(complex if np.iscomplexobj(a) else float) for a in (actual, expected)]
        return np.testing.assert_allclose(*wide, rtol=rtol, atol=rtol * floor)

    jax.tree.map(check, actual, expected)


def run_onnx_lstm(ops, inputs, attributes):
    """The outputs of an ONNX LSTM node, with the axis for directions that ONNX always has."""
    options = {name: a for name, a in attributes.items() if name not in ("layout", "hidden_size")}
    axis = attributes.get("layout", 0)
    single = attributes.get("direction") != "bidirectional"
    for ours, theirs in ("hidden", "initial_h"), ("cell", "initial_c"):
        if theirs in inputs:
            options[ours] = inputs[theirs].squeeze(axis) if single else inputs[theirs]
    options |= jaxops.lstm_weights_from_onnx(*map(inputs.get, "WRBP"))
    y, h, c = ops.lstm(
        inputs["X"], lengths=inputs.get("sequence_lens"), batch_first=axis, **options
    )
    if single:
        return [np.expand_dims(y, axis + 1), np.expand_dims(h, axis), np.expand_dims(c, axis)]
    return [y, h, c]
