"""gradcheck beside `jax.test_util.check_grads` and torch, always on the first call."""

import contextlib
import logging
import statistics
from functools import partial
from importlib.util import find_spec
from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax.test_util import check_grads

from benchmarks.models import gpt2_params
from benchmarks.timing import alone, duration, first_call, once, show
from examples import transformer
from gradcheck import assert_gradients, check_gradients

ROUNDS = 3  # for GPT-2, where page faults make single runs erratic
WRONG_ELEMENT = (123, 456)


def mlp_arrays(widths=(64, 192, 192, 4), batch=8):
    rng = np.random.default_rng(0)
    pairs = pairwise(widths)
    shapes = [shape for a, b in pairs for shape in ((a, b), (b,))]
    params = [rng.normal(size=shape) / shape[0] ** 0.5 for shape in shapes]
    return params, rng.normal(size=(batch, widths[0]))


def mlp(tanh, x, *params):
    for w, b in zip(params[::2], params[1::2], strict=True):
        x = tanh(x @ w + b)
    return (x**2).mean()


def ours_on_mlp(method):
    params, x = jax.tree.map(jnp.float32, mlp_arrays())
    return first_call(
        lambda: assert_gradients(partial(mlp, jnp.tanh, x), *params, method=method).status
    )


def torch_on_mlp():
    import torch

    params, x = mlp_arrays()
    params = [torch.tensor(p, requires_grad=True) for p in params]
    return once(lambda: torch.autograd.gradcheck(partial(mlp, torch.tanh, torch.tensor(x)), params))


def peer(f, *args):
    with contextlib.suppress(AssertionError):  # its verdict is not what is being timed
        check_grads(f, args, order=1, modes=["rev"])


@jax.custom_vjp
def slip(weight):
    return weight


slip.defvjp(lambda weight: (weight, None), lambda _, g: (g.at[WRONG_ELEMENT].add(1e-3),))


def gpt2(planted):
    params, tokens = gpt2_params(), np.random.default_rng(0).integers(50257, size=(1, 17))

    def loss(params):
        if planted:
            params = jax.tree.map(lambda leaf: leaf, params)
            layer = params["h"][5]["mlp"]["c_fc"]
            layer["weight"] = slip(layer["weight"])
        return transformer.loss(params, tokens)

    return loss, params


def on_gpt2(check, planted=False):
    loss, params = gpt2(planted)
    return first_call(lambda: check(loss, params) and None)


def find_the_slip(loss, params):
    logging.disable()
    report = check_gradients(loss, params, progress=False)
    [mismatch] = report.mismatches
    assert (mismatch.index, report.findings[0].name) == (WRONG_ELEMENT, "slip"), report


def on_ten_elements(check):
    def f(x):
        return jnp.sum(jnp.tanh(x) * jnp.exp(-(x**2)))

    x = jnp.linspace(-1, 2, 10)
    return statistics.median(first_call(lambda: check(f, x) and None) for _ in range(7))


def row(work, ours, name, theirs):
    compared = (
        [duration(theirs[0]), f"{theirs[0] / ours[0]:.2g}x"] if theirs else ["not installed", ""]
    )
    return [work, duration(ours[0]), f"{ours[1] / 1e9:.1f} GB", name, *compared]


def main():
    torch = alone(torch_on_mlp) if find_spec("torch") else None
    size = f"{sum(p.size for p in mlp_arrays()[0]):,}"
    rows = [
        row(
            f"MLP, {size} parameters, {method}",
            alone(ours_on_mlp, method),
            "torch gradcheck",
            torch,
        )
        for method in ("elements", "auto")
    ]
    checks = (peer,), (partial(assert_gradients, progress=False),), (find_the_slip, True)
    rounds = [[alone(on_gpt2, *check) for check in checks] for _ in range(ROUNDS)]
    theirs, right, wrong = (sorted(runs)[ROUNDS // 2] for runs in zip(*rounds, strict=True))
    rows += [
        row("GPT-2, 124M parameters", right, "check_grads", theirs),
        row("the same, naming one wrong element", wrong, "check_grads", theirs),
        row(
            "ten elements",
            alone(on_ten_elements, assert_gradients),
            "check_grads",
            alone(on_ten_elements, peer),
        ),
    ]
    show("gradcheck", ["Work", "Ours", "Peak memory", "Peer", "Peer's time", "Speed-up"], rows)


if __name__ == "__main__":
    main()
