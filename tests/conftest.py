import os
import shutil

import jax
import pytest
from hypothesis import settings

from flaxcnn.runtime import settings as runtime_settings
from tests import helpers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
# The workers inherit this. They fill the cores, so NumPy's and PyTorch's threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests compile many programs and hardly run them. XLA still makes the same fusions and buffers.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep downloads, decoded images and compiled programs out of the user's cache."""
    folder = tmp_path_factory.getbasetemp()
    shared_by_workers = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["FLAXCNN_CACHE"] = str(shared_by_workers / "cache")
    # Test workers and the processes that they start may share one GPU.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    # Two devices on any machine, here and in the processes that tests start.
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    helpers.use_two_cpu_devices()
    runtime_settings.start_training()


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """The tiny recipe, trained without interruption. Do not change it: see `run_copy`."""
    folder = tmp_path_factory.mktemp("finished") / "run"
    helpers.train(folder)
    return folder


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture
def optimized(monkeypatch):
    """Compile as users do."""
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
