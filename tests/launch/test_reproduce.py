"""launch/reproduce.sh, rehearsed with a tiny backbone on drawn images."""

import os
import signal
import subprocess
import sys
import time

import pytest
import toys
import viewers
from suite.test_suite import rows, stamps

pytestmark = pytest.mark.heavy


def start(data, *flags):
    env = {"REHEARSE": "1", "PYTHON": sys.executable, "JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.Popen(
        [toys.ROOT / "launch/reproduce.sh", *flags],
        env=os.environ | env | {"TFDS_DATA_DIR": str(data), "HF_HUB_OFFLINE": "1"},
        cwd=data,
        **dict.fromkeys(("stdout", "stderr"), subprocess.PIPE),
        text=True,
        start_new_session=True,
    )


def test_the_dry_run_names_the_manual_files_and_the_quick_form_fits_an_hour(tmp_path):
    whole = toys.finish(start(tmp_path, "--dry_run"))[0]
    assert whole.index("NWPU-RESISC45.rar") < whole.index("570 runs to do") and "all 1,000" in whole
    quick = toys.finish(start(tmp_path, "--quick", "--dry_run"))[0]
    page = (toys.ROOT / "docs/results.md").read_text("utf-8")
    likely = [text.split("likely to need ")[1].split(" GPU-hours")[0] for text in (whole, quick)]
    assert all(hours in page for hours in likely) and float(likely[1].split()[-1]) <= 1
    assert "45 runs to do" in quick and not list(tmp_path.iterdir())
    assert "--quick " in toys.finish(start(tmp_path, "--quik"), 2)[1]


def test_it_runs_the_tasks_that_it_has_resumes_and_typesets(vit, tmp_path):
    for task in ("dtd", "kitti"):
        toys.write_lists(tmp_path / task, (("train800", 32), ("val200", 16), ("test", 16)))
    # RESISC45 stops for want of its manual files, before any download.
    settings = {"suite.tasks": "vtab/dtd,vtab/resisc45,vtab/kitti", "model.backbone": vit}
    settings |= {"data.image_size": 16, "train.epochs": 1, "train.batch_size": 16}
    settings |= {"suite.seeds": "0,1", "model.prompt_length": 2}
    flags = ["--quick", *(f"--config.{key}={value}" for key, value in settings.items())]
    first, suite = start(tmp_path, *flags), tmp_path / "runs/reproduce_quick"
    while len(done := stamps(suite)) < 3:
        assert first.poll() is None, first.communicate()
        time.sleep(0.2)
    os.killpg(first.pid, signal.SIGKILL)
    first.communicate()
    said = toys.finish(start(tmp_path, *flags))[0]
    assert "Left out, for want of its data: vtab/resisc45" in said
    assert done.items() <= stamps(suite).items() and len(rows(suite)) == 2 * 5 * 2
    typeset = " ".join(viewers.compile_latex(suite / "paper.tex").split())
    assert "Difference from VPT-Deep" in typeset and "+ routing" in typeset
    assert "(unofficial split)" in typeset.replace("ﬃ", "ffi") and "its last epoch" in typeset
