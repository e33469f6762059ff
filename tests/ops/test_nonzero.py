import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import nonzero, reference
from tests.ops.cases import assert_same


def sparse(shape, density):
    return np.random.default_rng(0).random(shape) < density


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (32,), (33,), (7, 1, 13), (50, 211)])
def test_matches_numpy_at_every_density(shape):
    size = int(np.prod(shape)) // 2 + 3
    for density in 0, 0.005, 0.5, 0.97, 1:
        x = np.asarray(sparse(shape, density))
        assert_same(nonzero(x, size), reference.nonzero(x, size))


@pytest.mark.parametrize("density", [0, 0.3, 1])
def test_is_exact_without_a_size(density):
    x = sparse((9, 11), density)
    indices, count = nonzero(x)
    np.testing.assert_array_equal(indices, np.nonzero(x))
    assert count == x.sum()


def test_long_gaps_between_runs():
    x = np.zeros(10_000, np.int8)
    x[[31, 32, 9_999]] = x[5_000:5_100] = -1
    assert_same(nonzero(x), reference.nonzero(x))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_nan_and_subnormals_are_not_zero(dtype):
    x = np.array([0, -0.0, np.nan, jnp.finfo(dtype).smallest_subnormal, -np.inf], jnp.dtype(dtype))
    assert nonzero(np.tile(x, 500))[0].tolist() == [[i for i in range(2500) if i % 5 >= 2]]


def test_an_imaginary_part_is_not_zero():
    assert nonzero([0, 1j])[0].tolist() == [[1]]


def test_the_count_is_true_when_the_list_is_cut():
    indices, count = jax.jit(lambda x: nonzero(x, size=2))(jnp.ones(5))
    assert (indices.tolist(), count) == ([[0, 1]], 5)


def test_padding_is_dropped_by_scatters():
    indices, _ = nonzero([[0, 0], [0, 1]], size=3)
    assert jnp.zeros((2, 2)).at[*indices].add(1).tolist() == [[0, 0], [0, 1]]


def test_indices_can_be_used_under_grad():
    slope = jax.grad(lambda x: jnp.sum(x[*nonzero(x)[0]] ** 2 + 1))
    assert slope(jnp.array([0.0, 3.0])).tolist() == [0, 6]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (jax.jit(nonzero), ValueError, "needs `size`"),
        (jax.vmap(nonzero), ValueError, "needs `size`"),
        (lambda x: nonzero(x, -1), ValueError, "`size` must be zero or positive"),
        (lambda x: jax.jit(nonzero)(x, 2), TypeError, "`size`.*static_argnames"),
        (
            lambda _: jax.eval_shape(nonzero, jax.ShapeDtypeStruct((2**16, 2**16), bool)),
            ValueError,
            "`x` has 4294967296 elements",
        ),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(np.ones((2, 3)))


def test_subnormal_complex_numbers_are_not_zero():
    x = np.complex64([0, 1e-40, 1e-40j])
    assert_same(nonzero(x), reference.nonzero(x))
