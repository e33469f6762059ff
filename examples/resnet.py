"""ResNet-18 and ResNet-50 inference in plain JAX, on a flat dict of timm's tensors."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def conv(params, name, x, stride=1):
    kernel = params[f"{name}.weight"]
    padding = [(size // 2, size // 2) for size in kernel.shape[2:]]
    layouts = ("NHWC", "OIHW", "NHWC")
    return lax.conv_general_dilated(x, kernel, (stride, stride), padding, None, None, layouts)


def batch_norm(params, name, x):
    scale = params[f"{name}.weight"] * lax.rsqrt(params[f"{name}.running_var"] + 1e-5)
    return (x - params[f"{name}.running_mean"]) * scale + params[f"{name}.bias"]


def block(params, name, x, stride):
    """Two convolutions, or a bottleneck's three, and the shortcut around them."""
    strides = (1, stride, 1) if f"{name}.conv3.weight" in params else (stride, 1)
    y = x
    for n, step in enumerate(strides, start=1):
        y = batch_norm(params, f"{name}.bn{n}", conv(params, f"{name}.conv{n}", y, step))
        if n < len(strides):
            y = jax.nn.relu(y)
    if f"{name}.downsample.0.weight" in params:
        x = conv(params, f"{name}.downsample.0", x, stride)
        x = batch_norm(params, f"{name}.downsample.1", x)
    return jax.nn.relu(x + y)


def logits(params, images):
    """ImageNet scores for `images`, which are `[batch, height, width, 3]` and standardized."""
    x = jax.nn.relu(batch_norm(params, "bn1", conv(params, "conv1", images, stride=2)))
    padding = ((0, 0), (1, 1), (1, 1), (0, 0))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
    for stage in range(1, 5):
        for index in itertools.count():
            name = f"layer{stage}.{index}"
            if f"{name}.conv1.weight" not in params:
                break
            x = block(params, name, x, stride=2 if stage > 1 and index == 0 else 1)
    return x.mean((1, 2)) @ params["fc.weight"].T + params["fc.bias"]


def load_resnet(depth=18):
    """The published weights of `timm/resnet18.a1_in1k`, or of its 50-layer sibling."""
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file

    tensors = load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors"))
    return {name: tensor for name, tensor in tensors.items() if "num_batches_tracked" not in name}


def init(depth=18):
    """Random weights with the names and shapes of the published ones."""
    rng, params = np.random.default_rng(0), {}

    def layer(conv, norm, outputs, inputs, size):
        shape = (outputs, inputs, size, size)
        params[f"{conv}.weight"] = rng.normal(size=shape) / (size * inputs**0.5)
        for part, mean in ("weight", 0.5), ("bias", 0), ("running_mean", 0):
            params[f"{norm}.{part}"] = rng.normal(mean, 0.3, outputs)
        params[f"{norm}.running_var"] = np.ones(outputs)
        return outputs

    channels = layer("conv1", "bn1", 64, 3, 7)
    for stage, count in enumerate((2, 2, 2, 2) if depth == 18 else (3, 4, 6, 3)):
        width = 64 << stage
        convs = (
            [(width, 3), (width, 3)] if depth == 18 else [(width, 1), (width, 3), (4 * width, 1)]
        )
        for index in range(count):
            name, inputs = f"layer{stage + 1}.{index}", channels
            for number, (outputs, size) in enumerate(convs, 1):
                channels = layer(
                    f"{name}.conv{number}", f"{name}.bn{number}", outputs, channels, size
                )
            if channels != inputs:
                layer(f"{name}.downsample.0", f"{name}.downsample.1", channels, inputs, 1)
    params |= {
        "fc.weight": rng.normal(size=(1000, channels)) / channels**0.5,
        "fc.bias": np.zeros(1000),
    }
    return jax.device_put(params)
