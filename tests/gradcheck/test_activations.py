import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from gradcheck import check_activation_gradients
from tests.gradcheck import rules
from tests.support import normal

W, XS = normal(3, 3), normal(4, 3)
RIGHT, WRONG = rules.softsign_vjp(), rules.softsign_vjp(rules.times(2))


def network(activation):
    @jax.jit
    def f(w, xs):
        def step(h, x):
            return activation(checkpoint_name(h @ w + x, "pre")), None

        last = lax.scan(step, jnp.zeros(3), xs)[0]
        return (checkpoint_name(last, "last") ** 2).sum()

    return f


def test_values_inside_scan_and_jit_are_checked_at_each_iteration():
    report = check_activation_gradients(
        network(RIGHT), W, XS, activations=["pre", "last"], verbose=True
    )
    assert report
    pre = [row.analytic for row in report.comparisons if row.path == "pre"]
    np.testing.assert_allclose(pre, jax.grad(network(RIGHT), 1)(W, XS).ravel(), rtol=1e-4)


def test_only_activations_before_a_wrong_rule_fail():
    assert check_activation_gradients(network(WRONG), W, XS, activations="last")
    report = check_activation_gradients(network(WRONG), W, XS, activations=["pre", "last"])
    assert {row.path for row in report.mismatches} == {"pre"}
    assert (report.findings[0].name, report.findings[0].source.split(":")[0]) == (
        "softsign",
        __file__,
    )


def test_a_name_used_twice_is_numbered_and_options_apply():
    def f(x):
        return jnp.sin(checkpoint_name(WRONG(checkpoint_name(x, "h")), "h"))

    assert (
        check_activation_gradients(f, W, activations="h", skip="h#0", max_per_param=4).checked == 4
    )
    assert check_activation_gradients(f, W, activations="h").mismatches[0].path == "h#0"


def test_an_unknown_name_gets_the_list_of_those_that_exist():
    with pytest.raises(ValueError, match="marks `pre`, `last`"):
        check_activation_gradients(network(RIGHT), W, XS, activations=["hidden"])


def test_a_name_inside_a_custom_rule_is_refused():
    f = rules.with_backward(lambda x: checkpoint_name(x, "inner"), lambda g, x: (g,))
    with pytest.raises(ValueError, match="inside a function with a custom rule"):
        check_activation_gradients(f, W, activations="inner")


def test_an_activation_that_is_never_computed_is_inconclusive():
    def f(x):
        return lax.cond(x[0, 0] > 99, lambda: WRONG(checkpoint_name(x, "idle")), lambda: x)

    assert check_activation_gradients(f, W, activations="idle").status == "inconclusive"
