import numpy as np
import pytest
from data.pictures import noise

from pib_jax.data.dataset import ArraySource
from pib_jax.data.loading import cache

GB = 1 << 30
MACHINE = {"proc/meminfo": f"MemTotal:  {100 << 20} kB\nMemAvailable:   {90 << 20} kB\n"}
V2 = {
    "proc/self/cgroup": "0::/slurm/job/step\n",
    "sys/fs/cgroup/slurm/job/step/memory.max": "max\n",
    "sys/fs/cgroup/slurm/job/memory.max": f"{32 * GB}\n",
    "sys/fs/cgroup/slurm/job/memory.stat": f"anon {6 * GB}\nfile {20 * GB}\nanon_thp 7\n",
}
V1 = {  # A container sees its own group at the top, under the name that it has outside.
    "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{16 * GB}\n",
    "sys/fs/cgroup/memory/memory.stat": f"rss 5\ntotal_rss_huge 9\ntotal_rss {GB}\n",
}


@pytest.mark.parametrize(
    ("files", "gigabytes"),
    [
        ({}, 0),
        (MACHINE, 40),
        (MACHINE | V2, 10),
        (MACHINE | V1, 7),
        (MACHINE | V2 | {"sys/fs/cgroup/slurm/job/memory.max": f"{8 * GB}"}, 0),
    ],
)
def test_half_of_the_machine_and_of_the_job_stays_free(tmp_path, files, gigabytes):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cache.spare_bytes(tmp_path) == gigabytes * GB


@pytest.mark.parametrize(("spare", "kept"), [(0, 3), (9, 9), (100, 20)])
def test_a_growing_cache_takes_its_base_and_then_what_is_spare(monkeypatch, spare, kept):
    source, size = ArraySource([noise(n) for n in range(20)], [0] * 20), noise(0).size
    monkeypatch.setattr(cache, "BASE_BYTES", 3 * size)
    monkeypatch.setattr(cache, "_BLOCK", 2 * size)
    monkeypatch.setattr(cache, "spare_bytes", lambda: (spare - len(pixels.images)) * size)
    pixels = cache.PixelCache()
    assert cache.fits(kept * size, cache.GROWING)
    assert not cache.fits(101 * size, cache.GROWING)
    found = [pixels.get(source, index, np.asarray, cache.GROWING) for index in range(20)]
    np.testing.assert_array_equal(found, source.images)
    assert len(pixels.images) == kept
