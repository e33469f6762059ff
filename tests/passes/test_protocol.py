"""Passes that users write, and several in order."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxops import program
from jaxops.passes import MakeBatchNormGammaPositive, run_passes
from tests.passes.support import PARAMS, POSITIVE, X, folded, layer


class AbsToRelu(program.Rule):
    name = "abs_to_relu"

    def apply(self, op, inputs, proceed):
        return [jnp.maximum(inputs[0], 0)] if op.name == "abs" else proceed(op, inputs)

    def run(self, traced):
        return traced.rewrite([self]), any(op.name == "abs" for op in traced.ops())


def test_each_pass_sees_the_program_of_the_one_before():
    traced = program.trace(lambda x: jnp.abs(folded(PARAMS, x)), X)
    ours, theirs = MakeBatchNormGammaPositive(), AbsToRelu()
    assert run_passes(traced, [ours, theirs])[1] == [theirs.name]

    new, changed = run_passes(traced, [theirs, ours])
    assert changed == [theirs.name, ours.name]
    np.testing.assert_allclose(new(X), layer(PARAMS | {"g": POSITIVE}, X))
    np.testing.assert_allclose(traced(X), jnp.abs(folded(PARAMS, X)))
    assert run_passes(new, [ours]) == (new, [])


class Forgetful:
    name = "forgetful"

    def run(self, traced):
        return traced


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (AbsToRelu(), "must be a list"),
        ([AbsToRelu], r"`passes\[0\]` is .* Pass an instance"),
        ([AbsToRelu(), len], r"`passes\[1\]`"),
        ([Forgetful()], "'forgetful' returned a Program"),
    ],
)
def test_what_is_not_a_pass_is_named(passes, message):
    with pytest.raises(TypeError, match=message):
        run_passes(program.trace(jnp.abs, X), passes)


def test_a_function_has_to_be_traced_first():
    with pytest.raises(TypeError, match=r"jaxops\.program\.trace"):
        run_passes(layer, [])
