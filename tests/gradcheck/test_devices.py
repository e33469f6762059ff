import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType, NamedSharding

from gradcheck import assert_gradients, check_gradients
from tests.gradcheck import rules
from tests.support import normal

RIGHT, WRONG = rules.softsign_vjp(), rules.softsign_vjp(rules.times(1.01))


def verdicts(build, *args, **options):
    assert_gradients(build(RIGHT), *args, **options)
    assert check_gradients(build(WRONG), *args, **options).findings[0].name == "softsign"


@pytest.mark.parametrize("method", ["elements", "directions"])
@pytest.mark.parametrize(
    "weights", [jax.P(), jax.P("data")], ids=["data_parallel", "fully_sharded"]
)
@pytest.mark.parametrize("style", ["jit", "explicit", "shard_map"])
def test_eight_devices(style, weights, method):
    kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((8,), ("data",), (kind,), devices=jax.devices("cpu"))
    w = jax.device_put(normal(8, 2), NamedSharding(mesh, weights))
    x = jax.device_put(normal(8, 8), NamedSharding(mesh, jax.P("data")))

    def build(activation):
        def local(w, x):
            whole = jax.lax.all_gather(w, "data", tiled=True) if weights else w
            return jax.lax.pmean((activation(x @ whole) ** 2).mean(), "data")

        if style == "shard_map":
            return jax.shard_map(
                local, mesh=mesh, in_specs=(weights, jax.P("data")), out_specs=jax.P()
            )
        layout = jax.P("data") if style == "explicit" else None
        return jax.jit(lambda w, x: (activation(jnp.dot(x, w, out_sharding=layout)) ** 2).mean())

    with jax.set_mesh(mesh if style == "explicit" else None):
        verdicts(build, w, x, method=method, skip="x")


@pytest.mark.accelerator
@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("width", [8, 512])
def test_on_the_accelerator_with_default_precision_products(width, dtype):
    x = normal(16, width)
    verdicts(lambda rule: lambda w: rule(x @ w), normal(width, width) / width**0.5, dtype=dtype)
