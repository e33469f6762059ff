"""Small batch norms, and what is asserted of them."""

import jax
import numpy as np

from jaxops.passes import make_batchnorm_gamma_positive
from tests.support import normal

GAMMA = np.float32([1.5, -0.5, 0.0, -2.0])
POSITIVE = np.float32([1.5, 1e-10, 0.0, 1e-10])
# Names that say nothing: the scale, the shift, the mean and the variance.
PARAMS = {
    "g": GAMMA,
    "b": np.float32([0.1, -0.2, 0.3, 0.4]),
    "m": np.float32([-0.3, 0.2, -0.1, 0.5]),
    "v": np.float32([0.5, 1.0, 2.0, 4.0]),
}
X = normal(2, 3, 4)


def folded(p, x):
    return x * p["g"] + p["b"]


def layer(p, x):
    return jax.nn.relu(folded(p, x))


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(a, b)


def assert_changed(fn, *inputs, params=PARAMS, **options):
    """Only the negative elements of `params["g"]` change."""
    result = make_batchnorm_gamma_positive(fn, params, *(inputs or [X]), **options)
    assert result.changed, result
    assert not result.skipped, result
    assert_same(result.params, params | {"g": np.where(params["g"] < 0, POSITIVE[1], params["g"])})
    return result


def assert_left(fn, *inputs, reason, params=PARAMS, require_relu=False):
    """Nothing changes, for a reason that holds these words, or for None with no site listed."""
    result = make_batchnorm_gamma_positive(fn, params, *(inputs or [X]), require_relu=require_relu)
    assert not result.changed, result
    assert result.fn is fn
    assert result.max_output_change == 0
    assert_same(result.params, params)
    reasons = [skip.reason for skip in result.skipped]
    assert any(reason in text for text in reasons) if reason else not reasons, result
    return result


def named(cases):
    """Arguments for `parametrize` from a dict of cases."""
    return {"argvalues": cases.values(), "ids": cases.keys()}
