"""Pure, jit-compiled ops that are right at the edges."""
