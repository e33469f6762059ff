import jax.numpy as jnp
import pytest

import compare
import gradcheck
from jaxops.report import _progress
from tests.support import normal


@pytest.fixture
def _everything_is_long(monkeypatch):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)


@pytest.mark.usefixtures("_everything_is_long")
@pytest.mark.parametrize("method", ["elements", "directions"])
@pytest.mark.parametrize("progress", [True, False])
def test_a_long_check_shows_a_bar_unless_told_not_to(capsys, method, progress):
    gradcheck.assert_gradients(jnp.sin, normal(6), method=method, progress=progress)
    assert ("gradcheck" in capsys.readouterr().err) == progress


@pytest.mark.usefixtures("_everything_is_long")
def test_a_long_comparison_shows_a_bar(capsys):
    compare.assert_backends(jnp.sin, normal(6), candidate="cpu:1", per_op=True)
    assert "comparing op by op" in capsys.readouterr().err
