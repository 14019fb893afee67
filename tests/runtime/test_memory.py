import platform
import subprocess
import sys

import pytest

# Each block is a little too large for the hole that the last one left, as a step's can be.
STRANDS_BLOCKS = """
import time, numpy, psutil
from flaxcnn import host
from flaxcnn.runtime import settings
host.memory_limit, BLOCK = lambda: 0, 2**27
settings.prepare_process()
resident = lambda: psutil.Process().memory_info().rss
before, pins = resident(), []
for number in range(6):
    block = numpy.full(BLOCK + number * 2**20, 7, "uint8")
    pins.append(numpy.empty(2 * BLOCK, "uint8"))
    for _ in range(400):
        if resident() < 1.25 * (before + 1.2 * BLOCK):
            break
        time.sleep(0.05)
    assert block.min() == 7
    print((resident() - before) / BLOCK)
    del block
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_blocks_that_cannot_be_used_again_do_not_pile_up_when_memory_is_short(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    output = subprocess.check_output([sys.executable, "-c", STRANDS_BLOCKS])
    blocks_held = [float(line) for line in output.split()]
    assert len(blocks_held) == 6
    assert max(blocks_held) < 2
