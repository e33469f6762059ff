"""What a pass is, and how several run."""

from collections.abc import Iterable
from typing import Protocol, runtime_checkable

from jaxops.program import Program


@runtime_checkable
class Pass(Protocol):
    """A rewrite of a traced program. Any object with these two members is one."""

    @property
    def name(self) -> str:
        """What reports and errors call the pass."""

    def run(self, program: Program) -> tuple[Program, bool]:
        """Return the new program, and whether it differs from `program`."""


def run_passes(program: Program, passes: Iterable[Pass]) -> tuple[Program, list[str]]:
    """Run `passes` in order, each on the program that the one before returned.

    Args:
        program: From `jaxops.program.trace`.
        passes: Objects with a `name` and a `run` method.

    Returns:
        The last program, and the names of the passes that changed something.

    >>> import jax, jax.numpy as jnp
    >>> from jaxops import passes, program
    >>> gamma, beta, x = jnp.array([2.0, -1.0]), jnp.ones(2), jnp.ones((1, 2))
    >>> traced = program.trace(lambda x: jax.nn.relu(x * gamma + beta), x)
    >>> new, changed = passes.run_passes(traced, [passes.MakeBatchNormGammaPositive()])
    >>> changed, new(x).tolist()
    (['make_batchnorm_gamma_positive'], [[3.0, 1.0]])
    """
    if not isinstance(program, Program):
        raise TypeError(
            f"`program` must be a traced program, but is a {type(program).__name__}. "
            "Make one with `jaxops.program.trace(f, *args)`."
        )
    if not isinstance(passes, Iterable):
        raise TypeError(f"`passes` must be a list of passes, but is {passes!r}. Put it in one.")
    changers = []
    for index, step in enumerate(passes):
        if isinstance(step, type) or not isinstance(step, Pass):
            raise TypeError(
                f"`passes[{index}]` is {step!r}. Pass an instance with a `name` and a `run` method."
            )
        match step.run(program):
            case (Program() as program, changed):
                changers += [step.name] if changed else []
            case other:
                raise TypeError(
                    f"`run` of the pass {step.name!r} returned a {type(other).__name__}. "
                    "Return the pair `(program, changed)`."
                )
    return program, changers
