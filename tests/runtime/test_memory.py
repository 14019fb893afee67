import platform
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")

PRELUDE = """
import time, numpy, psutil
from flaxcnn import host
from flaxcnn.runtime import settings

BLOCK, room = 2**27, 1000
resident = lambda: psutil.Process().memory_info().rss
host.memory_limit = lambda: start + room * BLOCK
start = resident()
settings.prepare_process()
blocks = lambda: (resident() - start) / BLOCK

def settles_below(count):
    for _ in range(400):
        if blocks() < count:
            return True
        time.sleep(0.05)

pins = []
def step(number):
    # Each block is a little too large for the hole that the last one left, as a step's can be.
    block = numpy.full(BLOCK + number * 2**20, 7, "uint8")
    pins.append(numpy.empty(2 * BLOCK, "uint8"))
    return block
"""


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    return lambda script: subprocess.run([sys.executable, "-c", PRELUDE + script], check=True)


def test_freed_blocks_do_not_pile_up_when_memory_is_short(run):
    run("""
room = 2
for number in range(6):
    block = step(number)
    assert settles_below(2) and block.min() == 7
    del block
""")


def test_freed_blocks_are_kept_until_another_process_takes_the_room(run):
    run("""
for number in range(4):
    step(number)
time.sleep(0.3)
assert blocks() > 3
room = blocks()
assert settles_below(1)
""")
