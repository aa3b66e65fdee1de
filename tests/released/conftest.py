"""What was written for a release, on today's build. `./dev test released` runs these."""

import os

import pytest

pytest.register_assert_rewrite("builds")

from builds import RELEASES, TODAY  # noqa: E402


@pytest.fixture(scope="session", params=RELEASES, ids=str)
def release(request):
    return request.param


@pytest.fixture(scope="session", params=[*RELEASES, TODAY], ids=str)
def build(request):
    """For a test that must pass on the releases too, which shows that it asks for nothing new."""
    return request.param


@pytest.fixture
def torch_backend():
    """The PYTHONPATH that holds today's RPC backend."""
    if "TENSORWIRE_TEST_TORCH_BACKEND" not in os.environ:
        pytest.skip("this needs PyTorch: install micromamba, or set DEV_TORCH_PREFIX")
    return os.environ["TENSORWIRE_TEST_TORCH_BACKEND"]
