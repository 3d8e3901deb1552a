"""What makes a suite's table fit to stand beside a published one."""

import csv
import re
import shutil

import openpyxl
import pytest
import toys
from docs.manual import DOCS, blocks
from suite.test_suite import count, plan, rows
from suite.test_tables import RECORD, VTAB, body, papers, write

from pib_jax.errors import UserError
from pib_jax.main import main
from pib_jax.suite import by_task
from pib_jax.suite.folder import SuiteFolder

(APPENDIX,) = (one.text for one in blocks(DOCS / "vtab.md") if one.language == "csv")
ROWS = {
    "dtd": {"train.learning_rate": 0.003, "train.weight_decay": 0.01, "model.prompt_length": 10},
    "EuroSAT": {
        **{"train.learning_rate": 0.01, "train.weight_decay": 1e-4, "model.prompt_length": 50},
        "model.peft": ("lora", "ssf"),
    },
}


def final(plan, task, arm):
    (cell,) = (cell for cell in plan.cells([task]) if cell.column.method == arm)
    return plan.finals(cell, plan.choices(cell)[0])[0].config()


def test_vtab_searches_on_800_and_trains_on_all_1000_by_default():
    whole = plan("vtab")
    search, last = whole.search(whole.cells()[0])[0].config(), final(whole, VTAB[0], "vpt")
    assert [(c.data.train_split, c.train.select, c.train.test) for c in (search, last)] == [
        ("train", "last", False),
        ("trainval", "last", True),
    ]
    words = "800 training images.* 200 validation images.* all 1,000 .* its last epoch"
    assert re.search(words, whole.describe_protocol())
    assert "1,000" not in whole.describe_protocol(official=False)


@pytest.mark.parametrize(
    "flag",
    ["suite.protocol=paper", "train.select=best", "train.test=False", "data.shots=4", "fgvc"],
)
def test_the_papers_protocol_is_one_setting_away(flag):
    other = plan("vtab", flag) if "=" in flag else plan(flag)
    config = final(other, next(iter(other.tasks)), "vpt")
    assert (config.data.train_split, config.train.select) == ("train", "best")


def test_a_suite_keeps_the_protocol_that_it_began_with(tmp_path, capsys):
    SuiteFolder(tmp_path).save(plan("vtab:dtd", "suite.protocol=paper"), {})
    flags = ["--config=vtab:dtd", f"--workdir={tmp_path}", "--dry_run", "--no_estimate"]
    assert main(["suite", *flags]) == 0
    assert "the 800 training images and keeps its best" in capsys.readouterr().out


def test_a_vtab_task_given_as_a_plain_folder_is_pointed_out(tmp_path, capsys):
    folder = toys.write_lists(tmp_path / "eurosat")
    flags = [
        "suite",
        "--config=vtab",
        f"--workdir={tmp_path / 'out'}",
        "--dry_run",
        "--no_estimate",
    ]
    for task, warned in ((folder, True), ("vtab/eurosat", False)):
        assert main([*flags, f"--config.suite.tasks={task}", f"--config.data.root={tmp_path}"]) == 0
        assert ("as a plain folder" in capsys.readouterr().err) == warned


@pytest.mark.parametrize(
    ("protocol", "same"),
    [("vtab", ["Linear", "Full", "VPT-Deep", "PIB release"]), ("paper", ["PIB"])],
)
def test_published_rows_stand_under_their_protocol(tmp_path, protocol, same):
    summary = write(tmp_path, papers, {"suite.tasks": ("vtab",), "suite.protocol": protocol})
    tables = (tmp_path / "paper.tex").read_text("utf-8").split(r"\begin{table*}")[1:]
    for table in tables[:2]:
        section = table.split("under this table's protocol")[1].split("Measured here")[0]
        assert [name.removesuffix(" (published)") for name in body(section)] == same
        assert "arXiv 2203.12119" in table and "HST, GPS: their papers" in table
    assert all("Protocol: " in table and "tfds (official split)" in table for table in tables)
    assert body(tables[2])["Mean of the 19 tasks"] == ["+0.00 ($-$2.48 to +2.48)"]
    assert summary["Natural", "PIB (published)"]["protocol"] == "paper"


def test_the_papers_tables_have_the_other_test_sets(tmp_path):
    other = {"accuracy": 12.5, "headline": RECORD["headline"] | {"value": 12.5}}
    other |= {"interval": [5, 20], "images": 80, "classes": 3, "seen": 0, "fingerprint": ""}
    write(tmp_path, papers, {"suite.tasks": VTAB[:1]}, other_tests={"sketches": other})
    last = (tmp_path / "paper.tex").read_text("utf-8").split(r"\begin{table*}")[-1]
    assert "Accuracy on sketches" in last and "12.5" in body(last)["VPT-Deep"][1]
    assert "(published)" not in last


def test_vpts_published_recipe_and_search():
    both = plan("vtab", "suite.methods=vpt_published,pib_routed")
    assert count(both) == (19 * (40 + 3), 19 * 6)
    rates = both.grid_of("vpt_published")["train.learning_rate"]
    assert (rates[0], rates[-1]) == (0.05 * 64 / 256, 50 * 64 / 256)
    theirs, ours = (final(both, "vtab/sun397", arm) for arm in both.arms)
    assert (theirs.train.optimizer, theirs.model.prompt_dropout) == ("sgd", 0.1)
    assert (theirs.data.augment, theirs.loss.terms, ours.train.optimizer) == ("none", (), "adamw")
    confirmed = {"vtab/sun397": 5, "vtab/eurosat": 100, "vtab/dmlab": 100}  # By VPT's own demo.
    assert {t: final(both, t, "vpt_published").model.prompt_length for t in confirmed} == confirmed
    assert plan("vtab", "recipe=vpt").grid["train.learning_rate"] == rates


@pytest.fixture
def appendix(tmp_path):
    (path := tmp_path / "appendix.csv").write_text(APPENDIX)
    return path


def test_an_arm_takes_each_tasks_settings_from_its_table(appendix):
    arms = f'suite.arms={{"vpt": {{}}, "b": {{"method": "pib", "suite.by_task": "{appendix}"}}}}'
    two = plan("vtab", "suite.tasks=vtab/dtd,vtab/eurosat", arms)
    for task, row in zip(two.tasks, ROWS.values(), strict=True):
        assert {key: final(two, task, "b")[key] for key in row} == row
    assert count(two) == (2 * 3, 2 * 6) and final(two, "vtab/eurosat", "vpt").model.peft == ()
    assert "model.peft for each task from a table, and has no search" in two.describe_protocol()
    with pytest.raises(UserError, match="one row for vtab/cifar, and has none"):
        plan("vtab", arms)


def test_a_suite_stores_its_table_and_refuses_a_change(appendix, tmp_path):
    folder, flag = SuiteFolder(tmp_path / "suite"), f"suite.by_task={appendix}"
    folder.save(plan("vtab:dtd", flag), {})
    later = folder.extended_by(plan("vtab:eurosat", "suite.methods=pib"))
    assert final(later, "vtab/eurosat", "pib").model.peft == ("lora", "ssf")
    appendix.write_text(APPENDIX.replace("0.003", "0.004"))
    with pytest.raises(UserError, match=r"learning_rate for vpt on vtab/dtd \(0.003 there, 0.004"):
        folder.extended_by(plan("vtab:dtd", flag))


def test_the_table_as_people_save_it(appendix):
    cells = [*csv.reader(APPENDIX.splitlines())]
    cells[0] = [
        "Task",
        "Learning rate",
        "train.weight_decay",
        "Prompt length",
        "model.peft",
        "Notes",
    ]
    cells[1].append("from Table 13")
    for delimiter, encoding in ((";", "utf-8-sig"), ("\t", "utf-16")):
        with appendix.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([["Table 13"], [], *cells])
        assert by_task.read(appendix) == ROWS
    book = openpyxl.Workbook()
    for row in (cells[0], ["dtd", 0.003, 0.01, 10], ["EuroSAT", 0.01, 1e-4, 50, "lora,ssf"]):
        book.active.append(row)
    book.save(saved := appendix.with_suffix(".xlsx"))
    assert by_task.read(saved) == ROWS
    for name in ("pets", "Pets", "vtab/oxford_iiit_pet", "Oxford-IIIT Pet"):
        assert by_task.row_for({name: 1, "dtd": 2}, *["vtab/oxford_iiit_pet"] * 2) == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("task;loss.delta\ndtd;0,05", "line 2: write 0,05 with a decimal point"),
        ("task,model.peft\ndtd,lora,ssf", "line 2 has a cell under no heading"),
        ("task,epochs\ndtd,1\ndtd,2", "line 3 names dtd again"),
        ("task,epochs\ndtd,1\nvtab/dtd,2", "has dtd and vtab/dtd"),
        ("task,epochs\ndtd,many", "line 2: train.epochs takes a whole number"),
        ("task,epoch\ndtd,1", "mean 'epochs'"),
        ("task,epochs,train.epochs\ndtd,1,2", "one column for each setting"),
        ("name,epochs\ndtd,1", "a heading `task`"),
        ("task,learning_rate\ndtd,\nsvhn,1", "in place of a search, but not for vtab/dtd"),
        ("task,seed\ndtd,1", "Use suite.seeds"),
        (None, "there is no file"),
    ],
)
def test_a_table_that_would_be_misread(tmp_path, text, message):
    if text:
        (tmp_path / "t.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        plan("vtab:dtd", f"suite.by_task={tmp_path / 't.csv'}")


def test_a_table_and_an_extension_in_a_real_suite(toy_settings, tmp_path, refused):
    """Two versions of a file never share a table."""
    (table := tmp_path / "t.csv").write_text(f"task,epochs\n{toy_settings['data.source']},2")
    (file := tmp_path / "mine.py").write_text(
        "from pib_jax import extend\nextend.add_method('mine', {'loss.strength': 0.5})\n"
    )
    settings = toy_settings | {"method": "mine", "suite.seeds": 0, "suite.by_task": table}
    command = ["suite", *toys.flags(settings, workdir := tmp_path / "suite")]
    assert main([*command, f"--extension={file}"]) == 0
    (row,) = rows(workdir)
    assert row["train.epochs"] == "2" and toys.result(workdir / row["run"])["epochs"] == 2
    file.write_text(file.read_text() + "EDITED = True\n")
    more = [*command, "--config.suite.seeds=0,1"]
    assert "has changed since" in refused(*more, f"--extension={file}", "--dry_run")
    copy = re.search(r"old one, (\S+),", refused(*more, f"--extension={file}"))[1]
    assert main([*more, f"--extension={copy}"]) == 0 and len(rows(workdir)) == 2
    shutil.rmtree(next(workdir.glob("runs/*/mine")))
    assert main([*command, f"--extension={file}"]) == 0 and len(rows(workdir)) == 2


def test_an_earlier_suite_that_mixed_two_versions_says_so(tmp_path):
    for seed in (0, 1):
        kept = {"mine": {"copy": "mine.py", "sha256": str(seed)}}
        scores = lambda task, method, own, seed=seed: 1.0 if own == seed else None  # noqa: E731
        write(tmp_path, scores, {"suite.tasks": VTAB[:1]}, extensions=kept)
    captions = re.findall(r"\\caption.*", (tmp_path / "paper.tex").read_text("utf-8"))
    assert all("mine mix 2 versions" in caption for caption in captions)


def test_the_dry_run_tells_of_jpeg_tasks_beside_lossless_ones(tmp_path, refused):
    for task in ("dtd", "svhn"):
        toys.write_lists(tmp_path / task, (("train800", 3), ("val200", 3), ("test", 3)))
    flags = ["--config=vtab", f"--config.data.root={tmp_path}", f"--workdir={tmp_path / 'suite'}"]
    command = ["suite", *flags, "--dry_run", "--no_estimate"]
    assert main(command) == 0
    for path in (tmp_path / "dtd").rglob("*.png"):
        path.rename(path.with_suffix(".jpg"))
    for path in (tmp_path / "dtd").glob("*.txt"):
        path.write_text(path.read_text().replace(".png", ".jpg"))
    assert "vtab/dtd is from the JPEG folder release and vtab/svhn has" in refused(*command)
