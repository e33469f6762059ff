import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jaxops import program
from tests.support import normal

A, B = normal(16, 64), normal(64, 16)


def emulated(hardware, f, *args):
    return program.trace(f, *args)(*args, rules=[program.EmulateProducts(hardware)])


@pytest.mark.parametrize(
    ("hardware", "precision", "low", "high"),
    [
        ("tpu", None, 1e-3, 5e-3),
        ("tpu", "high", 1e-6, 2e-5),
        ("tpu", "highest", 0, 3e-7),
        ("tf32", None, 1e-4, 6e-4),
        ("tf32", "high", 1e-4, 6e-4),
        ("tf32", "highest", 0, 3e-7),
        ("tf32", lax.DotAlgorithmPreset.BF16_BF16_F32_X3, 1e-6, 2e-5),
    ],
)
def test_the_error_follows_each_ops_precision(hardware, precision, low, high):
    exact = np.float64(A) @ np.float64(B)
    actual = emulated(hardware, lambda a, b: jnp.matmul(a, b, precision=precision), A, B)
    assert low < np.linalg.norm(actual - exact) / np.linalg.norm(exact) < high


def test_a_tpu_rounds_operands_to_the_nearest_even_bfloat16():
    x = jnp.array([[1 + 2.0**-8], [1 + 3 * 2.0**-8]])
    assert emulated("tpu", jnp.matmul, x, jnp.ones((1, 1))).tolist() == [[1], [1 + 2.0**-6]]


def test_convolutions_are_emulated():
    def conv(x, w):
        return lax.conv(x, w, (1,), "SAME")

    x, w = normal(1, 4, 8), normal(4, 4, 3)
    rounded = [v.astype("bfloat16").astype("float32") for v in (x, w)]
    np.testing.assert_allclose(emulated("tpu", conv, x, w), conv(*rounded), atol=1e-6)


def test_infinities_survive_several_passes():
    def f(a):
        return jnp.matmul(a, jnp.ones((2, 1)), precision="highest")

    assert emulated("tpu", f, jnp.array([[jnp.inf, 1.0]])).tolist() == [[np.inf]]
