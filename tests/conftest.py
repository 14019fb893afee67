import os
import shutil

import jax
import pytest
from hypothesis import settings

from flaxcnn.runtime import settings as runtime_settings
from tests import helpers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep downloads, decoded images and compiled programs out of the user's cache."""
    folder = tmp_path_factory.getbasetemp()
    shared_by_workers = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    os.environ["FLAXCNN_CACHE"] = str(shared_by_workers / "cache")
    # Two devices on any machine, here and in the processes that tests start.
    os.environ["JAX_NUM_CPU_DEVICES"] = "2"
    helpers.use_two_cpu_devices()
    # Most tests compile programs and hardly run them, and LLVM's passes would double their time.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    runtime_settings.start()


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
def optimized():
    """For tests of the compiled code itself, and those that run it for long."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)
