"""The ops, one to a file. `jaxops` re-exports them all."""

from jaxops.ops._clamp import PropagateNan, clamp
from jaxops.ops._clipping import clip_by_global_norm, global_norm
from jaxops.ops._lstm import lstm
from jaxops.ops._lstm_weights import (
    lstm_weights_from_flax,
    lstm_weights_from_onnx,
    lstm_weights_from_torch,
)
from jaxops.ops._nonzero import nonzero
from jaxops.ops._top_k import top_k, top_k_indices, top_k_values

__all__ = [
    "PropagateNan",
    "clamp",
    "clip_by_global_norm",
    "global_norm",
    "lstm",
    "lstm_weights_from_flax",
    "lstm_weights_from_onnx",
    "lstm_weights_from_torch",
    "nonzero",
    "top_k",
    "top_k_indices",
    "top_k_values",
]
