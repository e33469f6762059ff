"""Record a run, and let the recording stand in for a backend."""

import linecache
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from compare._backend import Backend, BackendLike, as_backend
from compare._difference import errors, identical, is_float
from compare._host import concrete, gathered, is_key, replicas, to_host
from compare._kernels import Kernels
from compare._primitives import steps_of
from compare._recording import Recording, structure_of
from compare._side import Side
from compare._stepwise import Single
from jaxops.program import Op, Program, Rule, trace

MAX_BYTES = 2 << 30
_VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "transpose"}


def record(
    path: str | os.PathLike[str],
    f: Callable[..., Any],
    *args: Any,
    backend: BackendLike = None,
    per_op: bool = True,
    max_bytes: int = MAX_BYTES,
) -> Recording:
    """Write a run's inputs, outputs and per-op values to one file, to compare with elsewhere.

    Args:
        path: The file, which is replaced atomically.
        f: Any JAX function.
        *args: Its arguments.
        backend: The side to record; by default JAX's default device.
        per_op: Whether to keep each op's values, without which no op can be blamed.
        max_bytes: Refuse a larger recording, which is held in memory. Default 2 GiB.

    Returns:
        The recording, as `load` would return it.

    >>> import tempfile, compare, jax.numpy as jnp
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = record(f"{folder}/run.safetensors", jnp.tanh, jnp.arange(4.0))
    ...     compare.backends(jnp.tanh, reference=f"{folder}/run.safetensors").status
    'passed'
    """
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` comes first, and must be a path, not a {type(path).__name__}.")
    if not Path(path).parent.is_dir():
        raise FileNotFoundError(f"The folder of `path`, {Path(path).parent}, does not exist.")
    program = trace(f, *args)
    inputs = concrete(program.inputs(*args))
    side = Side(f, program, Backend() if backend is None else as_backend(backend, "backend"))
    names = _names(side.local) if per_op else {}
    recorder = _Recorder(side.kernels, names, max_bytes)
    recorder.check(_least_bytes(side.local, names))
    arrays = {f"input/{index}": to_host(value) for index, value in enumerate(inputs)}
    for index, value in enumerate(side.run(inputs)):
        first, *others = replicas(value)
        arrays[f"output/{index}"] = np.stack(
            [first, *(x for x in others if not identical(first, x))]
        )
    if per_op:
        recorder.size = sum(array.nbytes for array in arrays.values())
        local = [side.kernels.retyped(gathered(value)) for value in inputs]
        recorder.walk(side.local, local, "recording")
    for number, runs in enumerate(recorder.runs.values()):
        for part, values in enumerate(zip(*runs, strict=True)):
            arrays[f"op/{number}/{part - 1 if part else 'iterations'}"] = np.stack(values)
    recording = Recording(
        path=Path(path),
        backend=side.label,
        jax_version=jax.__version__,
        dtype=side.backend.dtype and str(side.backend.dtype),
        may_round_products=side.kernels.may_round_products,
        structure=structure_of(program.arguments, inputs),
        inputs=program.arguments.paths,
        outputs=program.results.paths,
        ops=list(recorder.runs),
        arrays=arrays,
    )
    recording.write()
    return recording


class _Recorder(Single):
    def __init__(self, kernels: Kernels, names: dict[tuple[int, ...], str], limit: int) -> None:
        super().__init__(kernels)
        self.names, self.limit, self.size = names, limit, 0
        self.runs: dict[str, list[list[np.ndarray]]] = defaultdict(list)

    def run(self, op: Op, inputs: list[Any]) -> list[Any]:
        outputs = self.kernels.run(op, inputs)
        if op.path in self.names:
            row = [np.array(op.iteration, np.int64), *map(to_host, outputs)]
            self.runs[self.names[op.path]].append(row)
            self.size += sum(array.nbytes for array in row)
            self.check(self.size)
        return outputs

    def check(self, size: int) -> None:
        if size > self.limit:
            raise ValueError(
                f"The recording would take at least {size:,} bytes, over the limit of "
                f"{self.limit:,}. Pass smaller inputs, `per_op=False` or a larger `max_bytes`."
            )


def _names(program: Program) -> dict[tuple[int, ...], str]:
    """Names for the ops to record that hold on another machine and in another release of JAX.

    A name counts its namesakes, so that ops go unmatched where a line traces to more or fewer.
    """
    stems = {}
    for op in steps_of(program):
        if op.name not in _VIEWS and not any(map(is_key, op.out_types)):
            file, _, line = op.source.rpartition(":")
            text = "" if op.source == program.site.source else linecache.getline(file, int(line))
            types = [f"{aval.dtype}{list(aval.shape)}" for aval in (*op.in_types, *op.out_types)]
            stems[op.path] = f"{op.name} {' '.join(types)} | {text.strip()}"
    totals, seen, names = Counter(stems.values()), Counter[str](), {}
    for path, stem in stems.items():
        seen[stem] += 1
        names[path] = f"{stem} | {seen[stem]} of {totals[stem]}"
    return names


def _least_bytes(program: Program, names: dict[tuple[int, ...], str]) -> int:
    """What the recording takes without any `while` loop or branch."""
    counts = [(1, [*program.jaxpr.in_avals, *program.jaxpr.out_avals])]
    for op in program.ops():
        if op.path in names and not any(a.name in ("cond", "while") for a in op.ancestors):
            counts.append(
                (math.prod(a.params.get("length", 1) for a in op.ancestors), op.out_types)
            )
    return sum(runs * aval.size * aval.dtype.itemsize for runs, avals in counts for aval in avals)


class RecordedSide(Side):
    """Answers from the file, and from this machine's CPU for ops that the file lacks."""

    def __init__(self, f: Callable[..., Any], program: Program, recording: Recording) -> None:
        super().__init__(f, program, Backend("cpu:0", dtype=recording.dtype))
        self.recording, self.label = recording, repr(recording)
        self.outputs = [recording.arrays[f"output/{i}"] for i in range(len(recording.outputs))]
        recorded = [(p, o.shape[1:]) for p, o in zip(recording.outputs, self.outputs, strict=True)]
        traced = [
            (p, _bits(t).shape)
            for p, t in zip(program.results.paths, program.jaxpr.out_avals, strict=True)
        ]
        if recorded != traced:
            only = [f"`{p}` of shape {s}" for p, s in sorted(set(recorded) ^ set(traced))]
            raise recording.mismatch(f"only one of the two returns {only[0]}")
        names = _names(self.local)
        self.has_every_op = set(recording.ops) == set(names.values())
        self.kernels = _RecordedKernels(self.backend, recording, names)

    @property
    def coarseness(self) -> tuple[float, int]:
        return super().coarseness[0], 2

    def under(self, rule: Rule) -> None:
        return None

    def compile(self, inputs: Sequence[Any]) -> list[Any]:
        return []

    def run(self, inputs: Sequence[Any]) -> list[Any]:
        self.recording.arguments(*inputs)
        return [list(copies) for copies in self.outputs]


def _bits(aval: Any) -> Any:
    return jax.eval_shape(jax.random.key_data, aval) if is_key(aval) else aval


class _RecordedKernels(Kernels):
    def __init__(
        self, backend: Backend, recording: Recording, names: dict[tuple[int, ...], str]
    ) -> None:
        super().__init__(backend)
        self.may_round_products = recording.may_round_products
        self._arrays = recording.arrays
        numbers = {name: number for number, name in enumerate(recording.ops)}
        self._rows = {
            (path, tuple(iteration)): (numbers[name], row)
            for path, name in names.items()
            if name in numbers
            for row, iteration in enumerate(self._arrays[f"op/{numbers[name]}/iterations"].tolist())
        }
        self._inputs: dict[Any, Sequence[Any]] = {}

    def manner(self, op: Op) -> Any:
        return super().manner(op), "recorded"

    def run(self, op: Op, inputs: Sequence[Any]) -> list[Any]:
        """The recorded outputs; for other inputs than at first, this machine's plus its error."""
        visit = op.path, op.iteration
        if visit not in self._rows:
            return super().run(op, inputs)
        number, row = self._rows[visit]
        recorded = [self._arrays[f"op/{number}/{i}"][row, ...] for i in range(len(op.out_types))]
        first = self._inputs.setdefault(visit, inputs)
        if all(identical(to_host(a), to_host(b)) for a, b in zip(first, inputs, strict=True)):
            return recorded
        return list(map(_shifted, super().run(op, inputs), super().run(op, first), recorded))


def _shifted(now: Any, then: Any, recorded: np.ndarray) -> np.ndarray:
    now, then = to_host(now), to_host(then)
    same = errors(then, recorded).reshape(now.shape) == 0
    with np.errstate(all="ignore"):
        return np.where(same, now, now - then + recorded if is_float(now.dtype) else recorded)
