"""The docs' commands and code, run as they stand, with a tiny backbone under the real names."""

import csv
import inspect
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from PIL import Image
from scipy import stats

import pib_jax
from pib_jax.analysis.charts import TITLES
from pib_jax.config.files import read_config
from pib_jax.main import main
from pib_jax.models.backbone import CUSTOM_BACKBONES, random_backbone
from pib_jax.models.vit import ViTSpec
from pib_jax.pages.text import write_csv
from pib_jax.suite.planning import make_plan

PAGES = [toys.ROOT / "README.md", *sorted((toys.ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (toys.ROOT / page).read_text("utf-8"), re.S)


def run_line(line):
    program, *words = shlex.split(line, comments=True)
    words = [str(p) for w in words for p in (sorted(Path().glob(w)) if "*" in w else [w])]
    if program == "pib":
        assert main(words) == 0, line
    else:
        program = {"python": sys.executable, "cp": "cp"}[program]
        assert subprocess.run([program, *words]).returncode == 0, line


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working folder with the photos that the docs speak of."""
    tiny = random_backbone(ViTSpec(width=16, depth=2, heads=2, mlp_width=32, patch=56), 224)
    for name in ("dinov2_s14", "dinov2_b14"):
        monkeypatch.setitem(CUSTOM_BACKBONES, name, lambda: tiny)
    monkeypatch.setattr("pib_jax.plan.planner._USUAL_EPOCHS", 8)
    monkeypatch.chdir(tmp_path)
    rng, kinds = np.random.default_rng(0), ("defective", "ok", "doubtful")
    for top, counts in {
        "photos": (230, 60),
        "more_photos": (20, 20),
        "new_photos": (20, 20),
        "week2_photos": (10, 10, 30),
    }.items():
        for kind, count in enumerate(counts):
            (folder := Path(top, kinds[kind] * (top != "new_photos"))).mkdir(
                parents=True, exist_ok=True
            )
            for number in range(count):
                pixels = np.uint8(
                    rng.integers(0, rng.integers(20, 100, 3), (12, 16, 3)) + 150 * np.eye(3)[kind]
                )
                Image.fromarray(pixels).save(folder / f"{kinds[kind]}_{top}{number}.jpg")


@pytest.mark.heavy
def test_the_tutorial_and_the_readme(desk):
    for line in "".join(blocks("docs/tutorial.md", "sh")).splitlines():
        run_line(line)
    scope = {}
    exec(*blocks("docs/tutorial.md", "python"), scope)
    assert scope["names"] == ["defective"] * 20 + ["ok"] * 20 and scope["features"].shape == (2, 16)
    assert len(Path("review.csv").read_text().splitlines()) == 41
    (photos,) = (block for block in blocks("README.md", "sh") if "folder:photos" in block)
    for line in photos.splitlines():
        run_line(line)


@pytest.mark.heavy
def test_the_targets_page(desk):
    rng = np.random.default_rng(0)
    for top in ("leaves", "food"):
        Path(top, "images").mkdir(parents=True)
        marks = rng.integers(0, 2, (60, 3))
        for number, row in enumerate(marks, 1):
            pixels = np.uint8(rng.integers(0, 100, (12, 24, 3)) + 150 * row)
            Image.fromarray(pixels).save(f"{top}/images/{number}.jpg")
    rows = [(f"images/{number}.jpg", *row) for number, row in enumerate(marks.tolist(), 1)]
    stresses, weights = blocks("docs/targets.md", "csv")
    stresses += "".join("{},{},{},{}\n".format(*row) for row in rows[3:])
    weights += "".join(
        f"{row[0]},{50 * row[1] + n / 4},piece{n}\n" for n, row in enumerate(rows[2:])
    )
    Path("leaves/stresses.csv").write_text(stresses)
    Path("food/weights.csv").write_text(weights)
    write_csv(Path("leaves/severity.csv"), ["path", "severity"], ([r[0], sum(r[1:])] for r in rows))
    for line in "".join(blocks("docs/targets.md", "sh")).splitlines():
        run_line(line)
    kinds = [pib_jax.load(run).result["target"] for run in ("stresses", "severity", "weights")]
    assert kinds == ["multilabel", "ordinal", "regression"]
    assert Path("grams.csv").read_text().startswith("path,label,confidence,low,high")


def test_the_targets_page_shows_the_committed_rows():
    page = (toys.ROOT / "docs" / "targets.md").read_text("utf-8")
    rows = [*csv.DictReader((toys.ROOT / "docs/panel/targets.csv").read_text().splitlines())]
    for task, digits in {"leaves": 1, "severity": 3, "food": 1, "cracks": 1}.items():
        means = (
            np.mean([float(r["score"]) for r in rows if (r["task"], r["contender"]) == (task, who)])
            for who in ("pib_jax", "lora")
        )
        assert "| {:.{n}f} | {:.{n}f} |".format(*means, n=digits) in page


@pytest.mark.heavy
def test_the_python_page(desk):
    scope = {}
    exec("".join(blocks("docs/python.md", "python")), scope)
    assert len(scope["scores"]) == 2 and list(scope["restored"].classes_) == ["dark", "light"]
    pairs = zip(scope["model"].predict(scope["images"]), scope["labels"], strict=True)
    assert sum(found == label for found, label in pairs) >= 18  # Two steps, on random weights.
    assert Path("diagnosis/report.html").exists() and Path("exported/model.onnx").exists()


@pytest.mark.heavy
def test_the_loop_of_ones_own_learns_on_the_real_backbone():
    scope = {}
    exec(blocks("docs/own_loop.md", "python")[0], scope)
    assert scope["history"][-1] < 0.75 * scope["history"][0]
    pairs = zip(
        *(jax.tree.leaves(scope[n]["prompts"]) for n in ("weights", "variables")), strict=True
    )
    assert all(abs(trained - fresh).max() > 0.003 for trained, fresh in pairs)


def test_the_reference_shows_every_public_signature():
    page = (toys.ROOT / "docs" / "python.md").read_text("utf-8")
    methods = inspect.getmembers(pib_jax.Model, inspect.isfunction)
    calls = {f"Model.{name}": call for name, call in methods if not name.startswith("_")}
    for name, call in (
        calls | {"fit": pib_jax.fit, "load": pib_jax.load, "pretrained": pib_jax.pretrained}
    ).items():
        parameters = inspect.signature(call).parameters.values()
        plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
        assert f"### `{name}{inspect.Signature(plain)}`" in page


def test_the_architecture_page_names_files_that_exist():
    page = (toys.ROOT / "docs" / "architecture.md").read_text("utf-8")
    names = re.findall(r"`(\w+/[\w/]*(?:\.py)?)`", page)
    missing = [
        n for n in names if not any((toys.ROOT / top / n).exists() for top in ("", "pib_jax"))
    ]
    assert len(names) > 25 and not missing


def test_the_suite_examples_make_plans(desk, capsys):
    Path("appendix.csv").write_text(*blocks("docs/suites.md", "csv"))
    lines = "".join(blocks("docs/suites.md", "(?:sh|console)") + blocks("README.md", "sh"))
    for line in lines.replace("\\\n", "").splitlines():
        if line.startswith("pib suite"):
            run_line(f"{line.split('#')[0]} --dry_run --no_estimate")
            assert "runs to do" in capsys.readouterr().out
    Path("mine.py").write_text(*blocks("docs/suites.md", "python"))
    assert len(make_plan(read_config("mine.py:dtd")).columns) == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        assert (path := page.parent / (target or page.name)).exists(), target  # noqa: RUF018
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_results_page_shows_the_committed_rows():
    tool = runpy.run_path(str(toys.ROOT / "launch/benchmarks/study_tables.py"))
    page = (toys.ROOT / "docs" / "study" / "README.md").read_text("utf-8")
    rows = tool["read_rows"](toys.ROOT / "docs" / "study" / "runs.csv")
    assert tool["fill"](page, rows) == page
    quick, tuned = (
        [float(rows["eurosat", arm, seed]["accuracy"]) for seed in (11, 12, 13)]
        for arm in ("quick", "tuned")
    )
    low, high = stats.ttest_rel(tuned, quick).confidence_interval()
    assert f"({low:+.1f} to {high:+.1f})" in page


@pytest.fixture
def study_layers(monkeypatch):
    monkeypatch.syspath_prepend(toys.ROOT / "launch/benchmarks")
    return runpy.run_path(str(toys.ROOT / "launch/benchmarks/study_layers.py"))


def test_the_results_page_shows_the_committed_layers(study_layers):
    study, read = toys.ROOT / "docs" / "study", study_layers["read"]
    page = (study / "README.md").read_text("utf-8")
    tables = (study_layers["by_run"](read(study / name)) for name in study_layers["COLUMNS"])
    assert "<!-- layers -->" in page
    assert study_layers["fill"](page, *tables) == page


def test_a_diagnosis_joins_the_study_and_is_paired_by_seed(study_layers, tmp_path, monkeypatch):
    rng, scores = np.random.default_rng(0), list(TITLES)
    layers, damage = rng.uniform(1, 9, (2, 4, 12, len(scores))), rng.uniform(10, 90, (2, 4))
    (study := tmp_path / "study").mkdir()
    (study / "README.md").write_text("Before\n<!-- layers -->\n<!-- end -->\nAfter")
    for name, columns in study_layers["COLUMNS"].items():
        write_csv(study / name, columns, [])
    monkeypatch.setitem(study_layers["main"].__globals__, "STUDY", study)

    def add(arm, seed, name):
        write_csv(
            tmp_path / "layers.csv",
            ["run", "layer", *scores, "method", "seed"],
            (
                ["/a/run", n, *row, name, seed]
                for n, row in enumerate(layers[arm, seed].tolist(), 1)
            ),
        )
        write_csv(
            tmp_path / "robustness.csv",
            ["run", "corruption", "strength", "accuracy"],
            [["/a/run", "clean", 0, 100], ["/a/run", "blur", 1, float(damage[arm, seed])]],
        )
        monkeypatch.setattr(sys, "argv", ["study_layers.py", str(tmp_path)])
        study_layers["main"]()
        return (study / "README.md").read_text("utf-8").replace("−", "-")

    monkeypatch.setitem(study_layers["main"].__globals__, "plot", lambda _: b"")
    assert "Not run" in add(0, 3, "paper_vpt")  # This seed stays without its pair.
    for seed in range(3):
        add(0, seed, "paper_vpt")
        page = add(1, seed, "paper_routed")
    late = layers[:, :3, 8:, scores.index("separability")].mean(axis=-1)
    for title, (base, ours) in {"Separability": late, "Accuracy on": damage[:, :3]}.items():
        line = next(line for line in page.splitlines() if line.startswith(f"| {title}"))
        shown = [float(n) for n in re.findall(r"[-+]?\d[\d.]*", line)]
        interval = stats.ttest_rel(ours, base).confidence_interval()
        assert shown[:2] == pytest.approx([base.mean(), ours.mean()], rel=0.005)
        assert shown[2:5] == pytest.approx([(ours - base).mean(), *interval], abs=0.05)
        assert shown[5:] == [(ours > base).sum(), 3]
    assert "/a/run" not in (study / "layers.csv").read_text()
    with pytest.raises(SystemExit, match="lora, which is no arm"):
        add(0, 0, "lora")
    drawn = study_layers["plot"](study_layers["by_run"](study_layers["read"](study / "layers.csv")))
    assert drawn.startswith(b"\x89PNG")


def test_every_stage_of_the_study_makes_a_plan():
    stages = runpy.run_path(str(toys.ROOT / "configs" / "study.py"))["STAGES"]
    arms = {}
    for stage in stages:
        plan = make_plan(read_config(f"study:{stage}", ["--config.suite.tasks=synthetic/count"]))
        assert plan.scored_split == ("test" if stage in ("final", "long") else "val")
        for name, arm in plan.arms.items():
            assert arms.setdefault(name, arm) == arm  # The rows know an arm by its name alone.
