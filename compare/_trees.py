"""Compare two pytrees."""

from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any, Unpack

import jax
import numpy as np

from compare._causes import Kind
from compare._difference import Tolerance
from compare._host import concrete
from compare._options import Tolerances, tolerance_of
from compare._report import Finding, Report, conclude
from compare._tolerance import UNKNOWN_WORK, Work
from compare._verdict import Leaf, paired, remarks, worst_of
from jaxops.program import caller_line


def trees(reference: Any, candidate: Any, **tolerances: Unpack[Tolerances]) -> Report:
    """Compare two pytrees of arrays, leaf by leaf.

    Nothing is known of the work behind them, so by default each element may lose a third of the
    coarser type's digits, relative to itself or to the typical element of its leaf.

    Args:
        reference: Any pytree. Its arrays may be JAX's, NumPy's or any that NumPy can read.
        candidate: The same.
        **tolerances: `atol`, `rtol`, `ulps` or `epsilon`, as for `backends`.

    Returns:
        A report, which is true only if the trees have the same leaves and they agree.

    >>> import numpy as np
    >>> trees({"w": np.ones(3)}, {"w": np.array([1, 1.5, 1])}).leaves[0].difference.index
    (1,)
    """
    judged = Trees((reference, candidate), "tree", tolerance_of(**tolerances))
    return judged.report("the reference", "the candidate", judged.findings("", caller_line()))


class Trees:
    """Two pytrees, matched by the paths of their leaves."""

    def __init__(
        self,
        trees: tuple[Any, Any],
        name: str,
        tolerance: Tolerance | None,
        works: Mapping[str, Work] | None = None,
    ) -> None:
        first, second = (_by_path(tree, name) for tree in trees)
        shared = [path for path in first if path in second]
        paths = [path for path in shared if _is_array(first[path]) and _is_array(second[path])]
        self.unmatched = dict.fromkeys(first.keys() ^ second.keys(), "is on one side only")
        for path in set(shared).difference(paths):
            if not _equal(first[path], second[path], path):
                self.unmatched[path] = "is not the same on both sides"
        references, candidates = ([tree[path] for path in paths] for tree in (first, second))
        behind = [(works or {}).get(path, UNKNOWN_WORK) for path in paths]
        self.outputs = paired(paths, references, candidates, tolerance, behind)

    def findings(self, name: str, source: str) -> list[Finding]:
        """The worst difference, if there is one."""
        finding = partial(Finding, kind=Kind.MISMATCH.value, name=name, source=source)
        if self.unmatched:
            return [finding(message="`{}` {}.".format(*min(self.unmatched.items())))]
        if all(output.leaf.agrees for output in self.outputs):
            return []
        worst = self.outputs[worst_of(self.outputs)]
        if difference := worst.leaf.difference:
            return [finding(message=f"`{worst.path}` is {difference}.", difference=difference)]
        expected, got = (array.shape for array in worst.pair)
        return [finding(message=f"`{worst.path}` has shape {got}, not {expected}.")]

    def report(
        self, reference: str, candidate: str, findings: Sequence[Finding], **fields: Any
    ) -> Report:
        leaves = [Leaf(path, (), "", None) for path in sorted(self.unmatched)]
        leaves += [output.leaf for output in self.outputs]
        notes = (*fields.pop("notes", ()), *remarks(self.outputs))
        return conclude(reference, candidate, leaves, findings, notes=notes, **fields)


def _by_path(tree: Any, name: str) -> dict[str, Any]:
    pairs = jax.tree.leaves_with_path(tree)
    return {name + jax.tree_util.keystr(path): _as_array(leaf) for path, leaf in pairs}


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return concrete([leaf])[0]
    return np.asarray(leaf) if isinstance(leaf, Number) or hasattr(leaf, "__array__") else leaf


def _equal(first: Any, second: Any, path: str) -> bool:
    try:
        return np.array_equal(first, second)
    except ValueError as error:  # `==` on an object that holds arrays
        raise TypeError(
            f"`{path}` is a {type(first).__name__}, which is neither an array nor a pytree. Pass "
            "its fields, or register it, as with `jax.tree_util.register_dataclass`."
        ) from error


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) or (
        isinstance(leaf, np.ndarray)
        and leaf.dtype.kind not in "OSU"
        and leaf.dtype != jax.dtypes.float0
    )
