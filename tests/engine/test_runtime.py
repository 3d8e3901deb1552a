"""What the command line sets for its own process: XLA's kernels and the allocator."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import toys

import pib_jax
from pib_jax.engine import runtime
from pib_jax.engine.devices import Devices

HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.parametrize(
    ("features", "given", "expected"),
    [
        ("avx2", "", "--xla_cpu_experimental_ynn_fusion_type=library_fusion_type_individual_dot"),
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
    runtime.set_xla_flags()
    flags = os.environ["XLA_FLAGS"].split()
    assert [flag for flag in flags if "_cpu_" in flag] == expected.split()
    assert [flag[2:].split("=")[0] for flag in flags if flag != given] == [*options]
    assert not runtime.compiler_options()
    if expected and not given:  # XLA aborts on a flag that it does not know.
        subprocess.run([sys.executable, "-c", "import jax; jax.devices()"], check=True)


def test_a_step_is_compiled_with_those_options_without_any_flag(monkeypatch):
    monkeypatch.setattr(runtime, "_best_options", lambda: {"xla_no_such_option": 1})
    devices = Devices.choose(2)
    step, ones = devices.pmap(lambda x: x + 1), devices.replicate(1.0)
    for use in (step, lambda x: step.lower(x).compile()):
        with pytest.raises(jax.errors.JaxRuntimeError, match="xla_no_such_option"):
            use(ones)


@pytest.mark.parametrize("given", [None, "true"])
def test_a_loaded_model_takes_one_card_and_only_the_memory_it_needs(
    finished_run, monkeypatch, given
):
    """JAX reads the variable as it starts, which is when it is first asked for devices."""
    name, seen, ask = "XLA_PYTHON_CLIENT_PREALLOCATE", [], jax.local_devices
    monkeypatch.setenv(name, given) if given else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(jax, "local_devices", lambda: seen.append(os.getenv(name)) or ask())
    assert pib_jax.load(finished_run)._run.engine.devices.count == 1 < len(ask())
    assert (seen[0], os.getenv(name)) == (given or "false", given)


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
