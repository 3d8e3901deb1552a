"""Whatever a name holds, it stays one cell and is no formula."""

import csv
import io
import re

import pyarrow.csv
import pytest
import toys
from data.pictures import write_image

from pib_jax.main import main
from pib_jax.pages.cells import csv_line
from pib_jax.pages.text import write_csv

BREAKS = ["\r", "\n", "\r\n", "\v", "\f", "\x1c", "\x85", "\u2028", "\t", ";", ",", '"', "\x01"]


@pytest.mark.parametrize("sign", BREAKS)
def test_a_name_stays_one_cell(tmp_path, sign):
    name = f"a{sign}=1+1"
    write_csv(tmp_path / "a.csv", ["path", "n"], [[name, 1.5], {"path": "b"}])
    with (tmp_path / "a.csv").open(encoding="utf-8", newline="") as file:
        assert list(csv.reader(file)) == [["path", "n"], [name, "1.5"], ["b", ""]]
    table = pyarrow.csv.read_csv(tmp_path / "a.csv").to_pydict()
    assert table == {"path": [name, "b"], "n": [1.5, None]}
    assert csv_line([name]).startswith('"')


@pytest.mark.parametrize("name", ["=1", "\r=1", "\t@a", "\x01-a", "\ufeff+a", "\uff1d1"])
def test_no_unseen_character_hides_a_formula(name):
    line = csv_line([name, "-1.5", -2, float("nan")])
    assert next(csv.reader([line])) == [f"'{name}", "-1.5", "-2", ""]


@pytest.mark.parametrize("more", [[], ["--excel"]])
def test_predict_keeps_a_carriage_return_in_its_cell(finished_run, tmp_path, capsys, more):
    path = write_image(tmp_path / "a\r=cmd.png")
    assert main(["predict", str(finished_run), str(path), *more]) == 0
    header, row = csv.reader(io.StringIO(capsys.readouterr().out, newline=""))
    assert len(row) == len(header) and str(path) in row[0]


def test_nothing_else_writes_csv():
    sources = (toys.ROOT / "pib_jax").rglob("*.py")
    assert not [p for p in sources if re.search(r"csv\.(Dict)?[wW]riter", p.read_text("utf-8"))]
