"""The batch-norm pass on timm's ResNets, beside compiling the model and running it twice."""

import statistics
from functools import partial

import jax

from benchmarks.timing import duration, first_call, show
from examples import resnet
from jaxops.passes import make_batchnorm_gamma_positive

ROUNDS = 3


def compile_and_run_twice(fn, params, images):
    """The least that it takes to measure a change by hand."""
    model = jax.jit(fn)
    return model(params, images), model(params, images)


def row(depth, batch, require_relu, closed_over):
    weights = resnet.load_resnet(depth)
    images = jax.random.normal(jax.random.key(0), (batch, 224, 224, 3))
    model = (resnet.logits, weights, images)
    if closed_over:
        model = (lambda _, images: resnet.logits(weights, images), None, images)

    results = []
    runs = (
        lambda: results.append(make_batchnorm_gamma_positive(*model, require_relu=require_relu)),
        partial(compile_and_run_twice, *model),
    )
    rounds = [[first_call(run) for run in runs] for _ in range(ROUNDS)]
    ours, by_hand = map(statistics.median, zip(*rounds, strict=True))
    return [
        f"ResNet-{depth}",
        batch,
        "closed over" if closed_over else "params",
        require_relu,
        sum(len(change.channels) for change in results[-1].changes),
        f"{results[-1].max_output_change:.3g}",
        duration(ours),
        duration(by_hand),
        f"{ours / by_hand:.2f}",
    ]


def main():
    cases = [(1, True, False), (8, False, False), (1, False, True)]
    headers = ["model", "batch", "weights", "require_relu", "gammas changed", "max_output_change"]
    show(
        "make_batchnorm_gamma_positive, from cold caches",
        [*headers, "pass", "compile + 2 runs", "ratio"],
        [row(depth, *case) for depth in (18, 50) for case in cases],
    )


if __name__ == "__main__":
    main()
