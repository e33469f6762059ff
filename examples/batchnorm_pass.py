"""Make the batch-norm gammas of timm's ResNet-18 positive: `python -m examples.batchnorm_pass`."""

import argparse

import jax
from safetensors.flax import save_file

from examples import resnet
from jaxops import passes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, choices=(18, 50), default=18)
    parser.add_argument("--save", metavar="PATH", help="write the default pass's weights here")
    options = parser.parse_args()

    params = resnet.load_resnet(options.depth)
    images = jax.random.normal(jax.random.key(0), (2, 224, 224, 3))

    print("Only the batch norms that feed a ReLU:\n")
    result = passes.make_batchnorm_gamma_positive(resnet.logits, params, images)
    print(result)
    if options.save:
        save_file(result.params, options.save)

    print("\nEvery batch norm:\n")
    print(passes.make_batchnorm_gamma_positive(resnet.logits, params, images, require_relu=False))


if __name__ == "__main__":
    main()
