import sys
from types import SimpleNamespace

import pytest

from flaxcnn import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")

V2 = {
    "cgroup": "0::/job/step\n",
    "mountinfo": "30 1 0:26 / {root}/fs rw - cgroup2 cgroup2 rw\n",
    "fs/cgroup.controllers": "cpu memory",
    "fs/job/cpu.max": "50000 100000",
    "fs/job/memory.max": "1048576",
    "fs/job/memory.current": "3000",
    "fs/job/memory.stat": "inactive_file 0",
    "fs/job/step/cpu.max": "max 100000",
    "fs/job/step/memory.max": "max",
    "fs/job/step/memory.current": "0",
    "fs/job/step/memory.stat": "inactive_file 0",
}
V1 = {
    "cgroup": "2:memory:/job\n1:cpu:/job\n",
    "mountinfo": "30 1 0:26 / {root}/memory rw - cgroup cgroup rw,memory\n"
    "31 1 0:27 / {root}/cpu rw - cgroup cgroup rw,cpu\n",
    "cpu/job/cpu.cfs_quota_us": "100000",
    "cpu/job/cpu.cfs_period_us": "100000",
    "memory/job/memory.limit_in_bytes": "1048576",
    "memory/job/memory.usage_in_bytes": "3000",
    "memory/job/memory.stat": "total_inactive_file 0",
}


@pytest.mark.parametrize("tree", [V2, V1])
def test_a_schedulers_limits_apply(tree, tmp_path, monkeypatch, request):
    from proclimits import _cgroup

    for name, text in tree.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(root=tmp_path))
    monkeypatch.setattr(_cgroup, "_PROC_SELF_CGROUP", tmp_path / "cgroup")
    monkeypatch.setattr(_cgroup, "_PROC_SELF_MOUNTINFO", tmp_path / "mountinfo")
    _cgroup.clear_cache()
    request.addfinalizer(_cgroup.clear_cache)
    # Of the 3,000 bytes in use, other processes hold 2,000.
    monkeypatch.setattr("psutil.Process.memory_info", lambda _: SimpleNamespace(rss=1000))
    assert (host.core_count(), host.memory_limit()) == (1, 2**20 - 2000)
