"""matplotlib, which is an extra."""

from typing import Any


def figure(width: float, height: float) -> Any:
    """A new figure of this size in inches, which a notebook or `pyplot.show` displays."""
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("`plot` needs matplotlib: install jaxops's `plot` extra.") from error
    drawing = pyplot.figure(figsize=(width, height), layout="constrained")
    if "inline" in pyplot.get_backend():  # or a notebook would show it again after the cell's value
        pyplot.close(drawing)
    return drawing
