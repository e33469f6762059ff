"""The batch-norm pass on timm's ResNets, beside compiling and running the model twice."""

import statistics
from functools import partial

import jax

from benchmarks.models import resnet_params
from benchmarks.timing import duration, first_call, once, show
from examples import resnet
from jaxops.passes import make_batchnorm_gamma_positive

ROUNDS = 3


def measure(fn, params, images, require_relu):
    """Seconds for the pass, for the model's first call, and for a later one."""
    model = partial(jax.jit(fn), params, images)
    run_pass = partial(make_batchnorm_gamma_positive, fn, params, images, require_relu=require_relu)
    return first_call(run_pass), first_call(model), once(model)


def row(depth, batch, require_relu, closed_over):
    weights = resnet_params(depth)
    images = jax.random.normal(jax.random.key(0), (batch, 224, 224, 3))
    model = (resnet.logits, weights, images)
    if closed_over:
        model = (lambda _, images: resnet.logits(weights, images), None, images)

    result = make_batchnorm_gamma_positive(*model, require_relu=require_relu)
    rounds = [measure(*model, require_relu) for _ in range(ROUNDS)]
    ours, first, later = map(statistics.median, zip(*rounds, strict=True))
    return [
        f"ResNet-{depth}",
        batch,
        "closed over" if closed_over else "params",
        require_relu,
        sum(len(change.channels) for change in result.changes),
        f"{result.max_output_change:.3g}",
        duration(ours),
        *(f"{duration(peer)} ({ours / peer:.2f})" for peer in (2 * first, first + later)),
    ]


def main():
    cases = [(1, True, False), (8, False, False), (1, False, True)]
    headers = ["model", "batch", "weights", "require_relu", "gammas changed", "max_output_change"]
    show(
        "make_batchnorm_gamma_positive, from cold caches (in brackets: pass / that time)",
        [*headers, "pass", "2 x (compile + run)", "compile + 2 runs"],
        [row(depth, *case) for depth in (18, 50) for case in cases],
    )


if __name__ == "__main__":
    main()
