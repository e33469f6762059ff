import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

from jaxops import PropagateNan, clamp, reference
from tests.ops.cases import assert_same
from tests.support import normal

NAN, INF = np.nan, np.inf


@pytest.mark.parametrize(
    ("x", "low", "high", "with_all", "with_none"),
    [
        (NAN, 0, 1, NAN, 0),
        (0.5, 2, 1, 1, 1),
        (NAN, 2, 1, NAN, 1),
        (0.5, NAN, 1, NAN, NAN),
        (0.5, 0, NAN, NAN, NAN),
        (NAN, None, 1, NAN, -INF),
        (INF, 0, None, INF, INF),
    ],
)
def test_edges(x, low, high, with_all, with_none):
    assert_same(clamp(x, low, high), np.float32(with_all))
    assert_same(clamp(x, low, high, PropagateNan.NONE), np.float32(with_none))


@pytest.mark.parametrize("mode", PropagateNan)
def test_every_combination_of_special_values(mode):
    values = [-INF, -1, -0.0, 0, 1, INF, NAN]
    x, low, high = np.float32(list(itertools.product(values, repeat=3))).T
    assert_same(clamp(x, low, high, mode), reference.clamp(x, low, high, mode))


def test_bounds_broadcast_and_take_the_dtype_of_x():
    x, low, high = normal(3, 1, dtype="bfloat16"), normal(4), np.float64(0.75)
    assert clamp(x, low, high).dtype == jnp.bfloat16
    assert_same(clamp(x, low, high), reference.clamp(x, low, high))


@pytest.mark.parametrize(
    ("x", "low", "high", "expected"),
    [
        (np.int32([2**31 - 1, -5]), 0, 2**31 - 2, np.int32([2**31 - 2, 0])),
        (np.uint8([0, 255]), -1, 300, np.uint8([0, 255])),
        (np.uint32([0, 2**32 - 1]), np.int32(5), None, np.uint32([5, 2**32 - 1])),
        (np.uint32([0, 2**32 - 1]), -(2**40), 2**32 - 2, np.uint32([0, 2**32 - 2])),
        (np.uint8([0, 255]), np.int32(300), 2**70, np.int32([300, 300])),
        (np.float32([0, INF]), None, 2**70, np.float32([0, 2**70])),
        ([0, 3], 0.5, [1, 2], np.float32([0.5, 2])),
    ],
)
def test_integers(x, low, high, expected):
    assert_same(clamp(x, low, high), expected)


@pytest.mark.parametrize(
    ("x", "low", "high", "receiver"),
    [
        (0.5, 0, 1, 0),
        (0, 0, 1, 0),
        (1, 0, 1, 0),
        (1, 1, 1, 0),
        (-1, 0, 1, 1),
        (2, 0, 1, 2),
        (0, 2, 1, 2),
        (NAN, 0, 1, 1),
    ],
)
def test_the_gradient_goes_whole_to_one_argument(x, low, high, receiver):
    slopes = jax.grad(clamp, (0, 1, 2))(*np.float32([x, low, high]), PropagateNan.NONE)
    assert list(slopes) == list(np.eye(3)[receiver])


@pytest.mark.parametrize("dtype", ["int4", "float8_e4m3fn"])
def test_a_bound_beyond_a_narrow_type_leaves_it_alone(dtype):
    x = jnp.array([-7, 1, 7], dtype)
    assert clamp(x, -1000, 1000).tolist() == clamp(x, None, 1000, PropagateNan.NONE).tolist()
    assert clamp(x, -1000, 1000).tolist() == [-7, 1, 7]


def test_the_gradient_of_a_bound_is_summed_in_its_own_type():
    x = jnp.full(70_001, 2, "float16")
    assert jax.grad(lambda high: clamp(x, 0, high).sum(dtype="float32"))(np.float32(1)) == len(x)


@pytest.mark.parametrize("sharded", range(3))
def test_any_one_argument_may_be_split_over_an_explicit_mesh(sharded):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices("cpu")[:2])
    arrays = [normal(4, 3, seed=seed) for seed in range(3)]
    specs = [jax.P("data") if index == sharded else jax.P() for index in range(3)]
    placed = jax.device_put(arrays, [jax.NamedSharding(mesh, spec) for spec in specs])
    assert_same(clamp(*placed), reference.clamp(*arrays))
    slopes = jax.grad(lambda arrays: clamp(*arrays).sum())
    with jax.set_mesh(mesh):
        found = slopes(placed)
    assert_same(found, slopes(arrays))


def test_derivatives_to_second_order(x64):
    x = normal(6, dtype="float64")
    check_grads(lambda *args: clamp(*args) ** 3, (x, -0.4, np.full(6, 0.3)), order=2)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"min": np.ones(2)}, ValueError, r"`x` \(3,\), `min` \(2,\)"),
        ({"max": 1j}, TypeError, "`max` is complex64"),
        ({"x": "text"}, TypeError, "`x` must be an array of numbers"),
        ({"x": {"a": 1.0}}, TypeError, "`x` must be an array of numbers"),
        ({"max": np.int64(2**40)}, ValueError, "`max` holds integers too large"),
        ({"x": [[1], [1, 2]]}, ValueError, "`x` must be an array"),
        ({"propagate_nan": True}, TypeError, "`propagate_nan` must be"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        clamp(**{"x": np.ones(3), "min": 0, "max": 1} | arguments)
