"""The models that benchmarks run: with published weights, or random ones of the same shapes."""

import os

import jax

from examples import resnet, transformer

RANDOM_WEIGHTS = "JAXOPS_BENCH_RANDOM_WEIGHTS"


def gpt2_params():
    if RANDOM_WEIGHTS in os.environ:
        return transformer.init(jax.random.key(0), 50257, length=1024, width=768, layers=12)
    return transformer.load_gpt2()[0]


def resnet_params(depth):
    return resnet.init(depth) if RANDOM_WEIGHTS in os.environ else resnet.load_resnet(depth)
