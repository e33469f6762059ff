"""The CPU against a real GPU or TPU."""

import jax
import jax.numpy as jnp
import optax
import pytest

import compare
from tests.compare.support import blame, training_step
from tests.support import normal

pytestmark = pytest.mark.accelerator


def product(a, b):
    return a @ b  # here


@pytest.fixture
def emulation():
    """The name of the emulation of this device's float32 products."""
    device = jax.devices()[0]
    if device.platform == "tpu":
        return "emulated-tpu"
    if "NVIDIA" not in device.device_kind or float(device.compute_capability) < 8:
        pytest.skip("this GPU has no TF32")
    return "emulated-tf32"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_training_step_agrees_at_the_highest_precision(dtype):
    with jax.default_matmul_precision("highest"):
        report = compare.assert_backends(*training_step(optax.adam(1e-3), dtype), per_op=True)
    assert "emulated" not in report.summary


@pytest.mark.usefixtures("emulation")
def test_default_precision_is_named_and_cured():
    operands = normal(256, 512), normal(512, 256)
    report = blame(product, *operands, kind="product precision", reference="cpu")
    assert report.findings[0].cured


def test_the_emulation_has_the_size_of_the_real_error(emulation):
    operands = normal(256, 512), normal(512, 256)
    real, emulated = (
        compare.backends(product, *operands, candidate=side).ops[0].made
        for side in (None, emulation)
    )
    assert emulated / 3 < real < 3 * emulated


def test_a_recording_of_the_device_serves_the_cpu(tmp_path):
    recording = compare.record(tmp_path / "device.safetensors", jnp.cumsum, normal(1000))
    compare.assert_backends(jnp.cumsum, reference=recording, candidate="cpu", per_op=True)
