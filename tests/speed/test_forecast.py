"""Forecasts for a card that is not here: `pib speed --target`, and a cluster's dry run."""

import json
import os
import re
import runpy
import subprocess

import pytest
import toys

from pib_jax.engine import gpus
from pib_jax.engine.loading import STEP_SHARE
from pib_jax.errors import RunError
from pib_jax.main import main
from pib_jax.speed import roofline
from pib_jax.speed.cards import CARDS, H100

GEMM = {
    "dot_dimension_numbers": {"lhs_contracting_dimensions": ["1"]},
    "precision_config": {"operand_precision": ["DEFAULT"]},
}
HLO = f"""
ENTRY %main {{
  %x = bf16[7000,1000]{{1,0}} parameter(0)
  %w = bf16[1000,5000]{{1,0}} parameter(1)
  %q = bf16[10,300,5,100]{{3,2,1,0}} parameter(2)
  %k = bf16[10,1000,5,100]{{3,2,1,0}} parameter(3)
  %y = (bf16[7000,5000]{{1,0}}, s8[99]{{0}}) custom-call(%x, %w), custom_call_target="__cublas$gemm", backend_config={json.dumps({"gemm_backend_config": GEMM})}
  %a = bf16[10,300,5,100]{{3,2,1,0}} custom-call(%q, %k, %k), custom_call_target="attend"
  ROOT %z = f32[7000,1000]{{1,0}} fusion(%x), kind=kLoop
}}"""  # noqa: E501


def test_the_cost_of_each_kind_of_kernel():
    """70 GFLOP at 700 TFLOP/s, 6 GFLOP at 300, and 42 MB at 2.8 TB/s; each with its launch."""
    found = {kernel.part: 1e6 * kernel.seconds for kernel in roofline.kernels(HLO, H100)}
    assert found == pytest.approx({"products": 102, "attention": 22, "other": 17})
    with pytest.raises(RunError, match="`while`"):
        list(roofline.kernels(HLO.replace(" fusion(", " while("), H100))


def test_flags_that_do_not_go_together(refused, tmp_path):
    assert "neither --peer nor" in refused("speed", "--target=h100", "--agreement")
    assert "Add --target=h100" in refused("speed", f"--hlo={tmp_path}")
    assert "--data is for --agreement" in refused("speed", "--data=demo/digits")


@pytest.mark.skipif(gpus.has_plugin(), reason="needs a JAX that is for CPUs only")
def test_without_the_cuda_packages_it_says_what_to_install(refused):
    assert 'pip install ".[cuda12]"' in refused("speed", "--target=h100")


@pytest.fixture(scope="module")
def cuda_python():
    """Runs the interpreter that has JAX's CUDA packages, and returns what it printed."""
    if not (python := os.environ.get("PIB_CUDA_PYTHON")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("PIB_CUDA_PYTHON is not set; launch/test.sh --all sets it on Linux")

    def run(*arguments):
        ours = ("JAX_NUM_CPU_DEVICES", "XLA_FLAGS")
        env = {name: value for name, value in os.environ.items() if name not in ours}
        done = subprocess.run(
            [python, *map(str, arguments)], env=env, cwd=toys.ROOT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return done.stdout

    return run


@pytest.mark.heavy
@pytest.mark.parametrize(("attention", "limit"), [("auto", 15), ("xla", 26)])
def test_vit_b_compiles_for_an_h100_within_its_time(
    cuda_python, require, tmp_path, attention, limit
):
    flags = ["--target=h100", f"--attention={attention}", "--train_prompts=50"]
    flags += [f"--hlo={tmp_path / 'hlo'}", f"--output={tmp_path / 'forecast.json'}"]
    assert "Nothing was measured" in cuda_python("-m", "pib_jax.main", "speed", *flags)
    train, evaluation = json.loads((tmp_path / "forecast.json").read_text())["cases"]
    assert train["forecast"] and train["batch_size"] == 64 and 1000 < train["memory_mb"] < 8000
    assert 2.14e3 / 700 < evaluation["milliseconds"] < train["milliseconds"] / 2
    assert 4.75e3 / 700 < train["milliseconds"] < limit  # The arithmetic alone is the floor.
    hlo = (tmp_path / "hlo" / "train-pib_routed-50.txt").read_text()
    assert hlo.count('"epilogue":"BIAS_GELU_AUX"') == 12
    reference = runpy.run_path(str(require(toys.ROOT.parent / "shared/tools/roofline.py")))[
        "kernels"
    ](hlo)
    assert train["milliseconds"] == pytest.approx(1e3 * sum(k.seconds for k in reference), rel=0.03)


DEFAULT_RUN = """
import sys
from pib_jax.config.build import flatten
from pib_jax.pipeline import facts, machine, request
from pib_jax.plan import planner
from pib_jax.speed import cards, cases, forecast, target
from pib_jax.suite.estimate import _Assumed

target.require_compiler()
card = cards.CARDS[sys.argv[1]]
config = request.run_config({"recipe": "tuned", "data.source": "demo/digits", "train.minutes": 999})
task = planner.Task({"train": 20_000, "val": 1500}, (2000,) * 10, 1e5)
known = machine.nominal_machine(config, target.absent_devices(card)), facts.possible_backbones(config)
plan = planner.plan(flatten(config), task, *known, _Assumed()).choices
model = plan["model.backbone"], plan["data.image_size"], plan["train.batch_size"]
row = forecast.forecast(cases.Case("train", "pib_routed", *model, 10, "auto", "auto", "tuned"), card, None)
print(*model, row["remat"], row["memory_mb"], row["milliseconds"])
"""  # noqa: E501


@pytest.mark.heavy
def test_the_default_run_compiles_within_an_8_gb_card(cuda_python):
    *plan, memory_mb, _ = cuda_python("-c", DEFAULT_RUN, "rtx4060").split()
    assert plan == ["dinov2_b14", "224", "32", "False"]
    assert 2000 < int(memory_mb) < STEP_SHARE * (CARDS["rtx4060"].pool >> 20)


TWO_CARDS = """
import sys
from pib_jax.speed import cards, cases, ours, target

target.require_compiler()
for backbone in sys.argv[1:]:
    case = cases.Case("train", "pib_routed", backbone, 16, 8, 3, "auto")
    step = ours.Ours(case, {"train.remat": True}, target.absent_devices(cards.H100, 2)).call()
    print("all-reduce" in target.compile_step(*step).as_text())
"""


@pytest.mark.heavy
def test_vit_and_swin_compile_for_two_cards_with_remat(cuda_python, vit, swin):
    assert cuda_python("-c", TWO_CARDS, vit, swin).split() == ["True", "True"]


def dry_run(tmp_path, spec, **settings):
    settings = {"suite.executor": "slurm", "suite.methods": "pib_routed"} | settings
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return main(["suite", f"--config={spec}", f"--workdir={tmp_path}", "--dry_run", *flags])


def test_a_clusters_dry_run_forecasts_gpu_hours_and_names_what_is_missing(tmp_path, capsys):
    """MoCo v3 is a ViT-B/16 whose weights must be fetched by hand."""
    settings = {"model.backbone": "moco_v3_b16", "train.epochs": 1000}
    assert dry_run(tmp_path, "vtab:dtd", **settings) == 0
    shown, warned = capsys.readouterr()
    assert "pib prepare vtab/dtd" in warned and "Missing weights for moco_v3_b16" in warned
    hours = float(re.search(r"The best case is ([\d.]+) GPU-hours", shown)[1])
    # Three searches on 800 images and three finals on 1,000, at about 4,500 images a second.
    assert hours == pytest.approx(1000 * 3 * (800 + 1000) / 4500 / 3600, rel=0.25)
    assert not list(tmp_path.iterdir())


def test_weights_of_an_unknown_shape_get_no_estimate(tmp_path, capsys):
    assert dry_run(tmp_path, "vtab:dtd", **{"model.backbone": "nobody/nothing"}) == 0
    shown, warned = capsys.readouterr()
    assert "nobody/nothing has yet to be downloaded" in warned
    assert "No estimate covers the 6 runs" in shown and "hours" not in shown
