import jax
import pytest


@pytest.fixture
def accelerator_branches(monkeypatch):
    """Run on this machine the code that `lax.platform_dependent` keeps for GPUs and TPUs."""
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
