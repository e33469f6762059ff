"""Bring arrays to the host, from any devices of any process."""

from copy import deepcopy
from operator import attrgetter
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


def is_key(value: Any) -> bool:
    return jax.dtypes.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)


def as_key(bits: Any, **kind: Any) -> jax.Array:
    return jax.random.wrap_key_data(bits, **kind)


def to_host(value: Any) -> np.ndarray:
    """The whole array, with no copy where it is on the CPU already. A key gives its bits."""
    if getattr(value, "dtype", None) == jax.dtypes.float0:  # an integer's gradient has no values
        return np.zeros(value.shape, bool)
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    if is_key(value):
        value = jax.random.key_data(value)
    if isinstance(value, jax.Array) and not value.is_fully_addressable:
        return replicas(value)[0]
    return np.asarray(value)


def to_device(value: Any, place: Any) -> jax.Array:
    """Put an array on a device or a sharding. Going by the host spares CPU devices a copy."""
    if is_key(value):
        bits = as_key(to_host(value), dtype=value.dtype)
        return jax.device_put(bits, place)
    array = to_host(value)
    if isinstance(place, jax.sharding.Sharding) and not place.is_fully_addressable:
        return jax.make_array_from_callback(array.shape, place, array.__getitem__)
    return jax.device_put(array, place)


def replicas(value: Any) -> list[np.ndarray]:
    """One whole array for each copy that the devices hold. JAX itself reads only the first."""
    if isinstance(value, list):  # of a recording
        return list(map(np.asarray, value))
    if is_key(value):
        value = jax.random.key_data(value)
    if not isinstance(value, jax.Array) or len(value.sharding.device_set) == 1:
        return [to_host(value)]
    copies: dict[str, list[np.ndarray]] = {}
    indices = {}
    for device, shard in _shards(value).items():
        index = value.sharding.devices_indices_map(value.shape)[device]
        indices[str(index)] = index
        copies.setdefault(str(index), []).append(shard)
    if len(copies) == 1:
        return copies.popitem()[1]
    wholes = []
    for shards in zip(*copies.values(), strict=True):
        wholes.append(np.empty(value.shape, value.dtype))
        for index, shard in zip(indices.values(), shards, strict=True):
            wholes[-1][index] = shard
    return wholes


def _shards(array: jax.Array) -> dict[Any, np.ndarray]:
    """What each device holds. Across processes this is a collective: all must call it."""
    local = {shard.device: shard.data for shard in array.addressable_shards}
    devices = sorted(array.sharding.device_set, key=attrgetter("id"))
    if array.is_fully_addressable:
        return {device: np.asarray(local[device]) for device in devices}
    mesh = Mesh(np.array(devices), "shards")
    with jax.set_mesh(None):
        stacked = jax.make_array_from_single_device_arrays(
            (len(devices), *array.sharding.shard_shape(array.shape)),
            NamedSharding(mesh, PartitionSpec("shards")),
            [shard[None] for shard in local.values()],
        )
        gathered = jax.jit(_same, out_shardings=NamedSharding(mesh, PartitionSpec()))(stacked)
    return dict(zip(devices, np.asarray(gathered.addressable_data(0)), strict=True))


def _same(array: jax.Array) -> jax.Array:
    return array


def gathered(value: jax.Array) -> jax.Array:
    """The array on one device of this process."""
    if len(value.sharding.device_set) == 1 and jax.typeof(value).sharding.mesh.empty:
        return value
    with jax.set_mesh(None):
        return to_device(value, jax.local_devices(backend="cpu")[0])


def copied(tree: Any) -> Any:
    """Arguments that a function may overwrite or donate, with no effect on another's."""
    return jax.tree.map(lambda x: deepcopy(x) if isinstance(x, np.ndarray | jax.Array) else x, tree)


def concrete(inputs: list[Any], or_shapes: bool = False) -> list[Any]:
    refused = jax.core.Tracer if or_shapes else (jax.core.Tracer, jax.ShapeDtypeStruct)
    if any(isinstance(value, refused) for value in inputs):
        raise TypeError(
            "This needs the arguments' values, but got tracers or `ShapeDtypeStruct`s. Call it "
            "outside `jit`, `grad` and `vmap`. `compare.prepare` takes shapes alone, and "
            "`compare.CompareOps` works inside `jit`."
        )
    return inputs
