"""A progress bar that appears only when work turns out to be long."""

from typing import Any

_QUIET_SECONDS = 5


def progress(description: str, total: int | None, unit: str, enabled: bool = True) -> Any:
    """A tqdm bar on stderr: use it as a context manager, and call `update(n)`."""
    from tqdm import tqdm

    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=True,
        delay=_QUIET_SECONDS,
        mininterval=0.5,
        leave=False,
        disable=not enabled,
    )
