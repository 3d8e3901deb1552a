"""`launch/benchmarks/panel.py`, and the page that it keeps."""

import argparse
import importlib.util
import itertools
import types
from pathlib import Path

import pytest
import toys

PAGE = toys.ROOT / "docs" / "panel"


def script(name):
    spec = importlib.util.spec_from_file_location(
        name, toys.ROOT / "launch/benchmarks" / f"{name}.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_the_page_shows_the_committed_rows():
    panel, page = script("panel"), (PAGE / "README.md").read_text("utf-8")
    rows = panel.read_rows(PAGE / "runs.csv")
    assert rows and panel.fill(page, rows) == page


def test_a_peer_is_tested_at_its_best_point_and_nothing_runs_twice(tmp_path, monkeypatch):
    panel, calls = script("panel"), []

    def peer(task, row):
        calls.append(row)
        best = ("size=64 " in row["given"]) + ("rate=0.0007" in row["given"])
        return {"steps": 1, "seconds": 1, "accuracy": 50 + 5 * best + int(row["seed"])}

    monkeypatch.setattr(panel, "run_peer", peer)
    monkeypatch.setattr(panel, "output_of", lambda *_: "a CPU\n")
    (tmp_path / "README.md").write_text("<!-- panel -->\n<!-- end -->\n")
    for _ in range(2):
        panel.main(["data", f"--page={tmp_path}", "--contenders=resnet", "--seeds", "1", "4"])
    assert [row["split"] for row in calls] == (["val"] * 4 + ["test"] * 2) * 5
    panel.main(["data", f"--page={tmp_path}", "--contenders=resnet", "--seeds=3", "--no-search"])
    page = (tmp_path / "README.md").read_text()
    assert f"| ResNet-18, searched | 2 | 2 |{' 62.5 |' * 6} 1 |" in page
    assert f"| ResNet-18, first guess | 2 | 1 |{' 53.0 |' * 6} 1 |" in page
    assert (tmp_path / "time.png").stat().st_size


@pytest.mark.heavy
@pytest.mark.parametrize(("peer", "size"), [("lora", 28), ("resnet", 32)])
def test_a_peer_learns_colours_and_stops_on_time(toy_settings, peer, size):
    module, task = script("panel_peer"), Path(toy_settings["data.source"])
    ticks = itertools.count(0, 0.125)  # So that a busy machine makes the same steps as a quiet one.
    module.time, module.BEGAN = types.SimpleNamespace(perf_counter=ticks.__next__), 0
    given = {"minutes": 0.25, "rate": 0.001, "augment": "d4", "seed": 0, "test": True}
    scores = module.run(argparse.Namespace(peer=peer, task=task, size=size, **given))
    assert (scores["seconds"], scores["steps"]) == (15, 119) and scores["test_accuracy"] > 45
