"""Two functions, and two pytrees."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import compare
from tests.support import marked_line, normal


def by_hand(x):
    weights = jnp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def test_a_port_that_only_rounds_otherwise():
    assert compare.functions(jax.nn.softmax, by_hand, 20 * normal(8, 50))


def test_a_numpy_reference():
    def reference(x):
        x = np.asarray(x, float)
        return np.sum(x - x.mean())

    assert compare.functions(reference, lambda x: jnp.sum(x - x.mean()), normal(1000))


def test_a_port_that_loses_accuracy_is_blamed_at_its_line():
    def port(x):
        variance = (x * x).mean() - x.mean() ** 2  # here
        return 2 * variance

    for pair in (lambda x: 2 * x.var(), port), (port, lambda x: 2 * x.var()):
        finding = compare.functions(*pair, 500 + normal(64)).findings[0]
        assert (finding.kind, finding.source) == ("cancellation", marked_line(port))


def test_a_port_of_another_formula():
    def port(x):
        return x.var(ddof=1)  # here

    finding = compare.functions(jnp.var, port, normal(1000)).findings[0]
    assert (finding.kind, finding.source) == ("mismatch", marked_line(port))
    assert finding.name == "port"


def test_a_reference_that_overwrites_its_argument():
    def double(x):
        return np.multiply(x, 2, out=x)

    x = np.ones(3, np.float32)
    assert compare.functions(double, lambda x: 2 * x, x)
    assert not compare.functions(double, lambda x: x, x)


def test_a_function_with_a_mutable_array_is_inconclusive_beyond_the_plain_tolerance():
    def double(x):
        ref = jax.new_ref(x)
        ref[...] *= 2
        return ref[...]

    assert compare.functions(double, lambda x: 3 * x, normal(3)).status == "inconclusive"
    assert compare.functions(double, lambda x: 3 * x, normal(3), rtol=0.1).status == "failed"


def test_a_few_logits_among_many_masked_ones():
    def masked(*logits):
        return jnp.full(50_000, -1e9).at[1:4].set(jnp.array(logits))

    assert compare.trees(masked(1, 2, 1e-7), masked(1, 2, 0))
    assert not compare.trees(masked(1, 2, 3), masked(1, 2, 3.1))


def test_an_object_that_holds_arrays_but_is_no_pytree():
    with pytest.raises(TypeError, match="neither an array nor a pytree"):
        compare.trees(SimpleNamespace(w=np.ones(2)), SimpleNamespace(w=np.ones(2)))


@pytest.mark.parametrize("other", [lambda x: x[:1], lambda x: (x, x), lambda x: {"x": x}])
def test_outputs_of_another_shape_or_structure(other):
    assert compare.functions(lambda x: x, other, normal(3)).status == "failed"


def test_an_error_in_a_function_is_not_swallowed():
    with pytest.raises(ZeroDivisionError):
        compare.functions(jnp.sin, lambda x: 1 / 0, 1.0)


@pytest.mark.parametrize(
    ("first", "second", "passes"),
    [
        ({"a": 1.0, "n": 3, "s": "x"}, {"a": jnp.float32(1), "n": np.int8(3), "s": "x"}, True),
        (np.float64(1 / 3), jnp.bfloat16(1 / 3), True),
        (np.float64(1), np.float64(1 + 1e-9), False),
        (np.int64(2**60), np.int64(2**60 + 1), False),
        (np.uint8(3), np.uint8(4), False),
        (np.inf, -np.inf, False),
        (np.nan, np.inf, False),
        (np.float32(3e38), np.float32(-3e38), False),
        (np.float32(1e-30), np.float32(2e-30), False),
        (1 + 1j, 1 - 1j, False),
        (0.0, -0.0, True),
        ({"a": 1.0, "s": "x"}, {"a": 1.0, "s": "y"}, False),
        ({"a": 1.0, "b": None}, {"a": 1.0, "b": 1.0}, False),
        (np.ones(1), np.ones((1, 1)), False),
    ],
)
def test_trees(first, second, passes):
    assert bool(compare.trees(first, second)) == passes


@given(arrays(np.float32, (2, 7)), st.floats(0, 10), st.floats(0, 2))
def test_tolerances_mean_what_they_do_in_numpy(pair, atol, rtol):
    with np.errstate(all="ignore"):
        close = np.isclose(pair[1], pair[0], rtol, atol, equal_nan=True)
    [leaf] = compare.trees(*pair, atol=atol, rtol=rtol).leaves
    assert leaf.difference.outside == np.count_nonzero(~close)
