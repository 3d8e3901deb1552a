"""The exported script agrees with `predict`, and the summary says what a reader must know."""

import csv
import re
import subprocess
import sys

import numpy as np
import pytest
import toys
from PIL import Image

import pib_jax
from pib_jax.main import main


@pytest.fixture(scope="module")
def script(finished_run, tmp_path_factory):
    folder = pib_jax.load(finished_run).export(tmp_path_factory.mktemp("model"), ["onnx"])
    return folder / "classify.py"


def deep_grey_with_transparency(path):
    values = np.full((16, 16), 1000, np.uint16)
    values[:4] = 30_000
    Image.fromarray(values).save(path, transparency=1000)


def huge(path):
    Image.new("1", (14_000, 13_600)).save(path)


def red(path):
    Image.new("RGB", (16, 16), (150, 100, 100)).save(path)


@pytest.mark.parametrize("write", [deep_grey_with_transparency, huge, red])
def test_the_script_writes_what_predict_writes(
    finished_run, script, tmp_path, capsys, monkeypatch, write
):
    monkeypatch.chdir(tmp_path)
    write("=1+1.png")
    assert main(["predict", str(finished_run), "=1+1.png"]) == 0
    (ours,) = csv.DictReader(capsys.readouterr().out.splitlines())
    output = subprocess.check_output([sys.executable, script, "=1+1.png"], text=True)
    (theirs,) = csv.DictReader(output.splitlines())
    assert (theirs["path"], theirs["label"]) == ("'=1+1.png", ours["label"])
    assert float(theirs["confidence"]) == pytest.approx(float(ours["confidence"]), abs=1e-4)
    assert write is not red or ours["label"] == "'=red"


def test_the_advice_on_the_probe_gives_the_quoted_score(toy_settings, tmp_path, capsys):
    settings = toy_settings | {"train.probe": True, "train.learning_rate": 0}
    assert main(toys.flags(settings, tmp_path / "tuned")) == 0
    summary = capsys.readouterr().out
    quoted, advice = re.search(r"images is ([\d.]+)%.* ((--config\.)?\S+=\w+)", summary).groups()[
        :2
    ]
    flag = advice if advice.startswith("--") else f"--config.{advice}"
    assert main([*toys.flags(settings, tmp_path / "probe"), flag]) == 0
    assert f"{toys.result(tmp_path / 'probe')['test_accuracy']:.2f}" == quoted
    assert "a linear probe, with no tuning" in capsys.readouterr().out
    assert pib_jax.load(tmp_path / "probe").evaluate()["accuracy"] == pytest.approx(
        float(quoted), abs=0.01
    )


def summary_of(settings, workdir, capsys):
    assert main(toys.flags(settings, workdir)) == 0
    return capsys.readouterr().out


def test_keeping_the_start_is_said_in_words(toy_settings, tmp_path, capsys):
    settings = toy_settings | {"model.head_init": "probe", "train.learning_rate": 0}
    assert "no epoch of tuning beat" in summary_of(settings, tmp_path, capsys)


def test_a_score_within_chance_is_said(toy_settings, finished_run, tmp_path, capsys):
    assert "no better than guessing" in summary_of(
        toy_settings | {"train.learning_rate": 0}, tmp_path, capsys
    )
    assert "guessing" not in summary_of(toy_settings, finished_run, capsys)


def test_a_temperature_that_does_harm_is_said_on_the_page(toy_settings, own_data, tmp_path, capsys):
    # With wrong validation labels, the temperature takes all confidence from a model that is right.
    lines = [line.split() for line in (own_data / "val200.txt").read_text().splitlines()]
    (own_data / "val200.txt").write_text("".join(f"{p} {(int(n) + 1) % 3}\n" for p, n in lines))
    settings = toy_settings | {"data.source": own_data, "train.select": "last"}
    assert (
        "temperature"
        not in summary_of(settings | {"train.report": True}, tmp_path / "run", capsys).split(
            "Saved in"
        )[0]
    )
    assert "the scaling does not help" in (tmp_path / "run/report.html").read_text()
