"""The guides' commands and code, run as they stand, with a tiny backbone under the real names."""

import csv
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import toys
from docs.manual import DOCS, GUIDES, blocks
from PIL import Image

import pib_jax
from pib_jax.commands.parser import parse
from pib_jax.config.files import read_command
from pib_jax.main import main
from pib_jax.models.backbone import CUSTOM_BACKBONES, random_backbone
from pib_jax.models.vit import ViTSpec
from pib_jax.pages.text import write_csv

ENGINEER = ("first_model", "data", "score", "shipping", "improving", "training")
RESEARCHER = ("vtab", "extending", "diagnostics")


def follow(page):
    """Does what a reader would, and returns the names that the page's Python has defined."""
    scope = {}
    for block in blocks(page if isinstance(page, Path) else DOCS / f"{page}.md"):
        if block.title:
            Path(block.title).write_text(block.text)
        elif block.runs and block.language == "python":
            exec(block.text, scope)
        elif block.runs:
            for line in block.lines:
                program, *words = shlex.split(line, comments=True)
                if program == "pib":
                    assert main(words) == 0, line
                else:
                    program = {"python": sys.executable, "cp": "cp"}[program]
                    assert subprocess.run([program, *words]).returncode == 0, line
    return scope


def rows(path):
    return [*csv.DictReader(Path(path).read_text().splitlines())]


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """A working folder with the photos that the guides speak of."""
    tiny = random_backbone(ViTSpec(width=16, depth=2, heads=2, mlp_width=32, patch=56), 224)
    for name in ("dinov2_s14", "dinov2_b14"):
        monkeypatch.setitem(CUSTOM_BACKBONES, name, lambda: tiny)
    monkeypatch.setattr("pib_jax.plan.planner._USUAL_EPOCHS", 8)
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.chdir(tmp_path)
    rng, numbers = np.random.default_rng(0), iter(range(1000, 2000))
    for top, counts in {
        "new_photos": (20, 20),
        "photos": (260, 60),
        "more_photos": (20, 20),
        "week2_photos": (10, 10, 30),
        "parts": (6, 6),
    }.items():
        for kind, count in enumerate(counts):
            folder = Path(top, ("rust", "healthy", "miner")[kind] * (top != "new_photos"))
            folder.mkdir(parents=True, exist_ok=True)
            for number in (next(numbers) for _ in range(count)):
                noise = rng.integers(0, rng.integers(20, 100, 3), (12, 16, 3))
                name = f"part{number // 2}_" * (top == "parts") + f"{number}.jpg"
                Image.fromarray(np.uint8(noise + 150 * np.eye(3)[kind])).save(folder / name)


def test_every_block_that_can_run_is_followed_here():
    followed = {*ENGINEER, *RESEARCHER, "targets", "own_loop"}  # test_plain_jax ends the last.
    running = {page for page in GUIDES if any(block.runs for block in blocks(page))}
    assert running == {toys.ROOT / "README.md", *(DOCS / f"{name}.md" for name in followed)}
    languages = {block.language for page in GUIDES for block in blocks(page)}
    assert languages == {"sh", "python", "csv", "text", "math"}


@pytest.mark.parametrize("page", GUIDES, ids=lambda page: page.stem)
def test_commands_that_cannot_run_here_have_real_flags_keys_and_scripts(page):
    for block in (one for one in blocks(page) if one.language == "sh" and not one.runs):
        for words in filter(None, (shlex.split(line, comments=True) for line in block.lines)):
            assert all((toys.ROOT / w).exists() for w in words if w.startswith(("launch/", ".ci")))
            if words[0] == "pib" and getattr(args := parse(words[1:]), "config", None):
                assert read_command(args.config, args.overrides).settings({})


@pytest.mark.heavy
def test_the_engineers_guides(desk):
    first, _, _, shipped, _, _ = map(follow, ENGINEER)
    expected = ["rust"] * 20 + ["healthy"] * 20
    assert first["names"] == [row["label"] for row in rows("labels.csv")] == expected
    assert min(first["scores"]) > 0.9 and shipped["name"] == "rust"
    assert [row["images"] for row in rows("verdicts.csv")] == ["2"] * 6
    assert set(pib_jax.load("final").classes) == {"healthy", "miner", "rust"}
    assert len({pib_jax.load(run).result["model"]["sha256"] for run in ("flipped", "again")}) == 1


@pytest.mark.heavy
def test_the_readme(desk, capsys):
    follow(toys.ROOT / "README.md")
    assert len(rows("labels.csv")) == 40 and Path("model/model.onnx").exists()
    assert "228 runs to do" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_researchers_guides(desk):
    toys.write_lists(Path("eurosat"))
    for page in RESEARCHER:
        follow(page)
    for table in ("trial/results.csv", "diagnosis/layers.csv"):
        assert {row["method"] for row in rows(table)} == {"vpt", "pib_routed", "gain_spread"}


def test_the_table_of_labels_is_read(desk, capsys):
    (table,) = (block.text for block in blocks(DOCS / "data.md") if block.language == "csv")
    Path("images").mkdir()
    for number in (1, 2, 3):
        Path(f"new_photos/100{number}.jpg").rename(f"images/{number}.jpg")
    Path("images/labels.csv").write_text(table.replace("images/", "") + "3.jpg,healthy,train\n")
    assert main(["check", "images/labels.csv"]) == 0
    assert "3 images in 2 classes" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_targets_guide(desk, capsys):
    rng = np.random.default_rng(0)
    marks = rng.integers(0, 2, (70, 3))
    for top in ("leaves", "food"):
        Path(top, "images").mkdir(parents=True)
        for number, row in enumerate(marks[: 70 if top == "leaves" else 60], 1):
            pixels = np.uint8(rng.integers(0, 100, (12, 24, 3)) + 150 * row)
            Image.fromarray(pixels).save(f"{top}/images/{number}.jpg")
    listed = [(f"images/{number}.jpg", *row) for number, row in enumerate(marks.tolist(), 1)]
    own, more = listed[:60], listed[60:]
    stresses, weights = (b.text for b in blocks(DOCS / "targets.md") if b.language == "csv")
    stresses += "".join("{},{},{},{}\n".format(*row) for row in own[3:])
    weights += "".join(f"{r[0]},{50 * r[1] + n / 4},piece{n}\n" for n, r in enumerate(own[2:]))
    Path("leaves/stresses.csv").write_text(stresses)
    Path("food/weights.csv").write_text(weights)
    write_csv(Path("leaves/severity.csv"), ["path", "severity"], ([r[0], sum(r[1:])] for r in own))
    write_csv(Path("leaves/more.csv"), ["path", "miner", "rust", "phoma"], more)
    boxes = ([f"leaves/{row[0]}", 2, 2, 12, 8] for row in more)
    write_csv(Path("boxes.csv"), ["path", "left", "top", "right", "bottom"], boxes)
    follow("targets")
    kinds = [pib_jax.load(run).result["target"] for run in ("stresses", "severity", "weights")]
    assert kinds == ["multilabel", "ordinal", "regression"]
    assert Path("grams.csv").read_text().startswith("path,label,confidence,low,high")
    assert "peaks inside" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_loop_of_ones_own_learns_on_the_real_backbone():
    exec(blocks(DOCS / "own_loop.md")[0].text, scope := {})
    assert scope["history"][-1] < 0.75 * scope["history"][0]
    pairs = zip(
        *(jax.tree.leaves(scope[n]["prompts"]) for n in ("weights", "variables")), strict=True
    )
    assert all(abs(trained - fresh).max() > 0.003 for trained, fresh in pairs)
