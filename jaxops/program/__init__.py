"""Trace a function once, then replay it under rules.

>>> import jax.numpy as jnp
>>> from jaxops import program
>>> lost = program.trace(lambda x: (x + 1e8) - 1e8, jnp.float32(1))
>>> float(lost(jnp.float32(1)))
0.0
>>> float(lost(jnp.float32(1), rules=[program.Retype("float64")]))
1.0
"""

from jaxops.program._compat import HIGH_LEVEL, scan_layout
from jaxops.program._concrete import moves_through_python
from jaxops.program._control_flow import bodies
from jaxops.program._interpreter import Proceed, Rule, evaluate, run_op
from jaxops.program._op import Op
from jaxops.program._products import PRODUCTS, EmulateProducts
from jaxops.program._program import Program, trace
from jaxops.program._retype import Retype
from jaxops.program._skeleton import Skeleton, is_inexact, parameters
from jaxops.program._source import called_by_jax, caller_line, is_jaxs, is_users

__all__ = [
    "HIGH_LEVEL",
    "PRODUCTS",
    "EmulateProducts",
    "Op",
    "Proceed",
    "Program",
    "Retype",
    "Rule",
    "Skeleton",
    "bodies",
    "called_by_jax",
    "caller_line",
    "evaluate",
    "is_inexact",
    "is_jaxs",
    "is_users",
    "moves_through_python",
    "parameters",
    "run_op",
    "scan_layout",
    "trace",
]
