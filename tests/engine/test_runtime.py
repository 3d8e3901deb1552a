"""What the command line sets for its own process: XLA's kernels and the allocator."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import toys

from pib_jax.engine import runtime

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.parametrize(
    ("features", "given", "expected"),
    [
        ("avx2", "", "--xla_cpu_experimental_ynn_fusion_type="),
        ("avx2 avx512f", "", ""),
        ("avx2 avx512f avx512_bf16", "", "--xla_cpu_prefer_vector_width=512"),
        ("avx512f avx512_bf16", *["--xla_cpu_prefer_vector_width=256"] * 2),
    ],
)
def test_each_kind_of_cpu_gets_flags_that_xla_knows(monkeypatch, features, given, expected):
    monkeypatch.setattr(runtime, "cpu_info", lambda: {"flags": features})
    monkeypatch.setenv("XLA_FLAGS", given)
    options = runtime.compiler_options()
    assert jax.jit(lambda x: x + 1, compiler_options=options)(1) == 2
    assert len(options) == 1 + bool(expected and not given)
    runtime.set_xla_flags()
    flags = {*os.environ["XLA_FLAGS"].split()}
    assert flags == {*expected.split(), "--xla_gpu_enable_triton_gemm=false"}
    assert not runtime.compiler_options()
    if expected and not given:  # XLA aborts on a flag that it does not know.
        subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], check=True)


@pytest.mark.skipif(
    not (HUGE_PAGES.exists() and "[madvise]" in HUGE_PAGES.read_text()),
    reason="huge pages are not on request here",
)
@pytest.mark.parametrize(
    ("command", "given", "expected"),
    [
        (["keys"], "", ""),
        (["evaluate", "run"], "", "glibc.malloc.hugetlb=1"),
        (["evaluate", "run"], "glibc.malloc.hugetlb=0", "glibc.malloc.hugetlb=0"),
    ],
)
def test_only_a_command_that_computes_restarts(tmp_path, command, given, expected):
    (file := tmp_path / "show.py").write_text(
        "import os\nprint(os.environ['GLIBC_TUNABLES'], flush=True)\nos._exit(0)\n"
    )
    process = toys.launch([*command, f"--extension={file}"], env={"GLIBC_TUNABLES": given})
    assert toys.finish(process)[0] == f"{expected}\n"
