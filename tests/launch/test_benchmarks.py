"""The scripts that compare accuracy with peft's LoRA."""

import argparse
import importlib.util
import itertools
import types
from pathlib import Path

import pytest
import toys


def script(name):
    spec = importlib.util.spec_from_file_location(
        name, toys.ROOT / "launch/benchmarks" / f"{name}.py"
    )
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_each_run_adds_a_row_and_none_runs_twice(tmp_path, monkeypatch):
    module, calls = script("measure_accuracy"), []

    def baseline(*command):
        calls.append(command)
        return f'Loading\n{{"accuracy": {len(calls)}, "steps": 3, "seconds": 1}}'

    monkeypatch.setattr(module, "output_of", baseline)
    for seeds in (["1"], ["1", "4"]):
        table = tmp_path / "rows.csv"
        module.main(["data", str(table), "--contenders=lora_56", "--tasks=elpv", "--seeds", *seeds])
    assert table.read_text().splitlines()[1:] == [
        f"elpv,lora_56,2,{seed},{number},1,3,dinov2_s14 56 flip"
        for number, seed in ((1, 1), (2, 4))
    ]


@pytest.mark.heavy
def test_lora_learns_colours_and_stops_on_time(toy_settings):
    module, task = script("lora_baseline"), Path(toy_settings["data.source"])
    ticks = itertools.count(0, 0.125)  # So that a busy machine makes the same steps as a quiet one.
    module.time, module.BEGAN = types.SimpleNamespace(perf_counter=ticks.__next__), 0
    given = {"minutes": 0.25, "rate": 0.001, "augment": "d4", "seed": 0}
    scores = module.run(argparse.Namespace(task=task, size=28, **given))
    assert (scores["seconds"], scores["steps"]) == (15, 119) and scores["accuracy"] > 45
