"""ONNX's LSTM."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxops.ops import _activations, _recurrence
from jaxops.ops._arguments import as_array, check_choice, check_limit, check_real

Direction = Literal["forward", "reverse", "bidirectional"]
Gates = ArrayLike | Sequence[Any]

_REVERSED = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


def lstm(
    x: ArrayLike,
    w: Gates,
    r: Gates,
    wb: Gates | None = None,
    rb: Gates | None = None,
    hidden: ArrayLike | None = None,
    cell: ArrayLike | None = None,
    *,
    lengths: ArrayLike | Sequence[int] | None = None,
    peepholes: Gates | None = None,
    direction: Direction = "forward",
    clip: ArrayLike | None = None,
    input_forget: bool = False,
    activations: Sequence[_activations.ActivationLike] | None = None,
    batch_first: bool = False,
    precision: lax.PrecisionLike = "highest",
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Run one LSTM layer over a batch of sequences, as ONNX defines it.

    With `z = x[t] @ w + h @ r + wb + rb` for each gate, and activations `F`, `G` and `H`:

        i = F(z_i + p_i * c)      f = F(z_f + p_f * c)      c = f * c + i * G(z_c)
        o = F(z_o + p_o * c)      h = o * H(c)

    The shapes below are for `T` steps, `B` sequences, `D` features and `H` hidden units. If
    bidirectional, the weights and states gain a leading axis of 2, and `y` is `[T, 2, B, H]`.

    Args:
      x: The inputs, `[T, B, D]`.
      w: Input weights, `[4, D, H]` or a list of four, in gate order i, o, f, c.
      r: Recurrent weights, `[4, H, H]` or a list of four.
      wb: Input biases, `[4, H]` or a list of four. Zero by default.
      rb: Recurrent biases, likewise.
      hidden: The initial hidden state, `[B, H]`. Zero by default.
      cell: The initial cell state, likewise.
      lengths: The length of each sequence, `[B]`. Past its end a sequence's state is frozen, its
        outputs are zero and its inputs are ignored.
      peepholes: `[3, H]`, in gate order i, o, f.
      direction: `"forward"`, `"reverse"` or `"bidirectional"`.
      clip: A bound on the magnitude of what enters `F` and `G`.
      input_forget: Whether to couple the gates, as `f = 1 - i`.
      activations: `F`, `G` and `H`, or all three for each direction. Each is a function, an ONNX
        name, or a tuple of a name, alpha and beta. The default is sigmoid, tanh, tanh.
      batch_first: Whether the batch axis leads in `x`, the states and all results.
      precision: Of the matrix products. The default gives the same answer on every backend;
        None follows JAX's setting, which is faster and coarser on GPUs and TPUs.

    Returns:
      The hidden state at every step, `[T, B, H]`, and the final hidden and cell states, `[B, H]`.

    >>> x, w, r = jnp.ones((5, 2, 3)), jnp.full((4, 3, 8), 0.1), jnp.full((4, 8, 8), 0.1)
    >>> y, y_h, y_c = lstm(x, w, r, lengths=[5, 2])
    >>> y.shape, y_h.shape, y_c.shape
    ((5, 2, 8), (2, 8), (2, 8))
    >>> bool((y_h[1] == y[1, 1]).all()), bool((y[2:, 1] == 0).all())
    (True, True)
    """
    check_choice(direction, "direction", tuple(_REVERSED))
    if clip is not None:
        check_limit(clip, "clip")
    required = {"x": x, "w": w, "r": r}
    optional = {"wb": wb, "rb": rb, "hidden": hidden, "cell": cell, "peepholes": peepholes}
    given = required | {name: value for name, value in optional.items() if value is not None}
    arrays = {name: as_array(value, name) for name, value in given.items()}
    if lengths is not None:
        lengths = as_array(lengths, "lengths")
        _check_lengths(lengths, np.shape(arrays["x"]), batch_first)
    reverse = _REVERSED[direction]
    passes = tuple(
        _recurrence.Options(backward, functions, bool(input_forget), precision)
        for backward, functions in zip(
            reverse, _activations.resolve(activations, len(reverse)), strict=True
        )
    )
    return _lstm(arrays, lengths, clip, passes, bool(batch_first))


def _check_lengths(lengths: Any, x_shape: tuple[int, ...], batch_first: bool) -> None:
    if len(x_shape) != 3:
        return  # `_check_shapes` has the better message
    batch, steps = x_shape[:2] if batch_first else x_shape[1::-1]
    if np.shape(lengths) != (batch,):
        raise ValueError(f"`lengths` must have shape [B] = {(batch,)}, not {np.shape(lengths)}.")
    if not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise TypeError(f"`lengths` must hold integers, not {lengths.dtype}.")
    if isinstance(lengths, jax.core.Tracer) or not getattr(lengths, "is_fully_addressable", True):
        return
    values = np.asarray(lengths)
    if (wrong := values[(values < 0) | (values > steps)]).size:
        raise ValueError(f"`lengths` holds {wrong[0]}, but must lie between 0 and T = {steps}.")


def _check_shapes(arrays: dict[str, jax.Array], bidirectional: bool, batch_first: bool) -> None:
    both = "2" if bidirectional else ""
    state = f"B{both}H" if batch_first else f"{both}BH"
    layouts = {"x": "BTD" if batch_first else "TBD", "r": f"{both}4HH", "w": f"{both}4DH"}
    layouts |= {"wb": f"{both}4H", "rb": f"{both}4H", "peepholes": f"{both}3H"}
    layouts |= {"hidden": state, "cell": state}
    sizes = {"2": 2, "3": 3, "4": 4}
    for name, layout in layouts.items():
        if name not in arrays:
            continue
        check_real(arrays[name], name)
        shape = arrays[name].shape
        known = [f"{axis} = {sizes[axis]}" for axis in "BDH" if axis in layout and axis in sizes]
        if len(shape) == len(layout) and all(
            sizes.setdefault(axis, size) == size for axis, size in zip(layout, shape, strict=True)
        ):
            continue
        message = f"`{name}` must have shape [{', '.join(layout)}]"
        message += f"{' with ' if known else ''}{' and '.join(known)}, not {shape}."
        if name in ("w", "r"):
            message += (
                ' Weights for two directions need `direction="bidirectional"`, and '
                "`jaxops.lstm_weights_from_onnx`, `_torch` and `_flax` convert other layouts."
            )
        raise ValueError(message)


@partial(jax.jit, static_argnums=(3, 4))
def _lstm(
    arrays: dict[str, jax.Array],
    lengths: jax.Array | None,
    clip: jax.Array | None,
    passes: tuple[_recurrence.Options, ...],
    batch_first: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    bidirectional = len(passes) == 2
    _check_shapes(arrays, bidirectional, batch_first)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.result_type(*arrays.values(), float)
        wide = jnp.promote_types(dtype, jnp.float32)
    x = arrays.pop("x").astype(dtype)
    x = x.swapaxes(0, 1) if batch_first else x
    live = None
    if lengths is not None:
        live = (jnp.arange(len(x), dtype=jnp.int32)[:, None] < lengths.astype(jnp.int32)[None])[
            ..., None
        ]
        x = jnp.where(live, x, 0)  # or a NaN in the padding would reach the gradients

    def one_direction(index: int) -> tuple[jax.Array, ...]:
        def get(name: str, dtype: Any, shape: Any = None) -> Any:
            if name not in arrays:
                return None if shape is None else jnp.zeros(shape, dtype)
            axis = 1 if batch_first and name in ("hidden", "cell") else 0
            array = arrays[name].astype(dtype)
            return lax.index_in_dim(array, index, axis, keepdims=False) if bidirectional else array

        size = arrays["r"].shape[-1]
        bias = get("wb", wide, (4, size)) + get("rb", wide, (4, size))
        state = (x.shape[1], size)
        y, h, c = _recurrence.run(
            passes[index],
            x,
            get("w", dtype),
            get("r", dtype),
            bias,
            get("hidden", dtype, state),
            get("cell", wide, state),
            get("peepholes", wide),
            clip,
            live,
        )
        return y.swapaxes(0, 1) if batch_first else y, h, c.astype(dtype)

    if not bidirectional:
        return one_direction(0)
    y, h, c = zip(one_direction(0), one_direction(1), strict=True)
    axis = int(batch_first)
    return jnp.stack(y, axis + 1), jnp.stack(h, axis), jnp.stack(c, axis)
