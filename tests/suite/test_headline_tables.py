"""What a suite's tables say of their numbers, from result files that the tests write."""

import csv

import toys

from pib_jax.store.migrations import migrate
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite import report
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.planning import make_plan
from pib_jax.suite.results import Results

RECORD = RunFolder(toys.ROOT / "tests/released/fcf04bd/run").result()
TEXTS = ("table.md", "table.tex", "paper.tex", "report.html")


def test_the_tables_lead_with_the_headline_and_say_what_it_is(tmp_path):
    headlines = {
        "plain": {"value": 70.0},
        "tail": {"value": 50.0, "measure": "balanced_accuracy", "classes": ["a"], "left_out": 7},
        "leaky": {"value": None, "interval": None, "cautions": ["All are copies."]},
    }
    for name in (*headlines, "one", "two"):
        (tmp_path / name).mkdir()
    given = {"suite.tasks": tuple(str(tmp_path / name) for name in headlines), "suite.seeds": (0,)}
    given |= {
        "suite.methods": ("vpt",),
        "suite.learning_rates": (0.1, 0.2),
        "suite.search_seeds": (0,),
    }
    given["suite.sweep"] = {"model.backbone": (str(tmp_path / "one"), str(tmp_path / "two"))}
    plan, folder = make_plan(given), SuiteFolder(tmp_path / "suite")
    for cell in plan.cells():
        result = RECORD | {"headline": RECORD["headline"] | headlines[cell.task]}
        result["backbone"] = RECORD["backbone"] | {"name": cell.column.swept[0][1]}
        for trial, scores in zip(plan.search(cell), ((90, 40), (80, 60)), strict=True):
            more = dict(zip(("val_accuracy", "val_score"), scores, strict=True))
            folder.run(trial).write("result.json", result | more)
        (final,) = folder.finals(plan, cell)
        assert final.choice == {"train.learning_rate": 0.2}
        folder.run(final).write("result.json", result)
    (folder.path / "table.md").write_text("Mine")
    report.write_all(Results(folder, plan), folder.path)
    assert (folder.path / "table.md").read_text() == "Mine"
    (folder.path / "table.new.md").replace(folder.path / "table.md")

    rows = [*csv.DictReader((folder.path / "results.csv").read_text().splitlines())]
    assert {(row["task"], row["score"], row["measure"]) for row in rows} == {
        ("plain", "70.0", "accuracy"),
        ("tail", "50.0", "balanced_accuracy"),
        ("leaky", "", "accuracy"),
    }
    assert {row["test_accuracy"] for row in rows} == {str(RECORD["test_accuracy"])}
    assert {row["model.backbone"] for row in rows} == {"one", "two"}
    for name in TEXTS:
        text = (folder.path / name).read_text()
        assert "50.0" in text and f"{RECORD['test_accuracy']:.1f}" not in text
        assert "balanced accuracy on tail. A mean over both averages different measures" in text
        assert "as few as 1 of the 3 classes" in text and "up to 7 images" in text
        assert "leaky: All are copies." in text
    for name in (*TEXTS, "results.csv", "search.csv", "summary.csv"):
        assert f"{tmp_path.parent.name}/" not in (folder.path / name).read_text()


def test_a_stored_suites_later_runs_select_as_its_first_did(tmp_path):
    stored = {"presets": {"defaults": {}}, "own_presets": {"arm": {"defaults": {}}}}
    plan = migrate("suite", tmp_path, {"format_version": 3, "plan": stored})["plan"]
    for presets in (plan["presets"], plan["own_presets"]["arm"]):
        assert presets["defaults"] == {"train.select_by": "accuracy"}
