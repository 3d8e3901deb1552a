"""A suite's arithmetic and its tables, from result files that the tests write."""

import csv

import numpy as np
import pytest
import toys
import viewers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from pib_jax.config.files import read_config
from pib_jax.data.benchmarks.tasks import BENCHMARKS
from pib_jax.errors import UserError
from pib_jax.pages import figures, text
from pib_jax.store.run_folder import RunFolder
from pib_jax.suite import means, plots, report
from pib_jax.suite.folder import SuiteFolder
from pib_jax.suite.planning import make_plan
from pib_jax.suite.published import PUBLISHED
from pib_jax.suite.results import Results

VTAB = BENCHMARKS["vtab"]
RECORD = RunFolder(toys.ROOT / "tests/released/fcf04bd/run").result()
RECORD |= {"learning_rate": 0.1, "image_size": 224, "recipe": "paper", "epochs": 100}
RECORD["data"] |= {"variant": "tfds", "official": True}
RECORD["backbone"] |= {"name": "vit_b16_in21k"}
ODD = ("a_b 5% R&D", "<script>alert(1)", "=$x^2$ #{[|~\\", "[1] été 猫")


def write(path, score, settings, **changes):
    """A suite without a search. `score(task, method, seed)` may return None for a missing run."""
    plan, folder = make_plan({"suite.learning_rates": (), **settings}), SuiteFolder(path)
    for trial in (trial for cell in plan.cells() for trial in plan.finals(cell, {})):
        if (accuracy := score(trial.cell.task, trial.cell.column.method, trial.seed)) is not None:
            result = RECORD | {"test_accuracy": accuracy}
            result["headline"] = RECORD["headline"] | {"value": accuracy}
            result["data"] = RECORD["data"] | {"fingerprint": trial.cell.task}
            for name, change in changes.items():
                result[name] = result.get(name, {}) | change if isinstance(change, dict) else change
            folder.run(trial).write("result.json", result)
    report.write_all(Results(folder, plan), path)
    lines = (path / "summary.csv").read_text(encoding="utf-8").splitlines()
    return {(row["task"], row["method"]): row for row in csv.DictReader(lines)}


def papers(task, method, seed):
    return PUBLISHED["PIB"][task] + (seed - 1) * (method == "vpt")


def test_the_papers_figures_give_the_papers_means(tmp_path):
    summary = write(tmp_path, papers, {"suite.tasks": ("vtab",)})
    names = ("Natural", "Specialized", "Structured", "Mean of the 3 groups", "Mean of the 19 tasks")
    for method, expected in {
        "pib_routed": (82.98, 85.83, 63.18, 77.33, 75.24),
        "vpt": (82.98, 85.83, 63.18, 77.33, 75.24),
        "PIB (published)": (82.98, 85.83, 63.18, 77.33, 75.24),
        "PIB release (published)": (83.28, 84.89, 61.70, 76.62, 74.53),
        "VPT-Deep (published)": (78.49, 82.43, 55.00, 71.97, 69.43),
        "HST (published)": (82.83, 87.13, 64.45, 78.13, 75.99),
        "GPS (published)": (83.74, 86.78, 61.89, 77.47, 75.18),
        "Linear (published)": (68.93, 77.15, 26.85, 57.64, 52.94),
    }.items():
        assert [float(summary[n, method]["mean"]) for n in names] == pytest.approx(
            expected, abs=0.01
        )
    overall = summary["Mean of the 19 tasks", "pib_routed"]
    interval = stats.ttest_1samp([1, 0, -1], 0).confidence_interval()
    assert (float(overall["low"]), float(overall["high"])) == pytest.approx(interval)


@pytest.mark.parametrize(("benchmark", "mean"), [("fgvc", 92.10), ("hta", 93.01)])
def test_the_other_benchmarks_published_means(benchmark, mean):
    (groups,) = means.mean_rows(BENCHMARKS[benchmark]).values()
    assert means.mean_of(groups, PUBLISHED["PIB"]) == pytest.approx(mean, abs=0.005)


@given(st.integers(2, 12), st.integers(0, 1000))
def test_paired_intervals_match_scipys(count, seed):
    ours, base = np.random.default_rng(seed).normal(80, 3, (2, count))
    gap = means.paired_difference(dict(enumerate(ours)) | {99: 0}, dict(enumerate(base)))
    assert gap.interval == pytest.approx(stats.ttest_rel(ours, base).confidence_interval())


@pytest.mark.parametrize("seeds", [(0, 1, 2), (1,)])
def test_no_overall_mean_while_a_run_is_missing(tmp_path, seeds):
    def score(task, method, seed):
        return None if (task, method) == ("vtab/kitti", "vpt") and seed in seeds else 50.0

    summary = write(tmp_path, score, {"suite.tasks": ("vtab",)})
    for row in ("Structured", "Mean of the 3 groups", "Mean of the 19 tasks"):
        assert (summary[row, "vpt"]["mean"], summary[row, "pib_routed"]["mean"]) == ("", "50.0")
    assert summary["Natural", "vpt"]["mean"] == "50.0"
    for name in ("table.md", "table.tex", "report.html"):
        assert f"lacks vtab/kitti ({3 - len(seeds)} of 3 seeds)" in (tmp_path / name).read_text()


def test_a_part_of_vtab_does_not_take_its_name():
    assert list(means.mean_rows(VTAB[:8])) == ["Natural", "Mean of the 8 tasks"]


def test_an_outlier_is_flagged_and_kept(tmp_path):
    settings = {"suite.tasks": VTAB[:1], "suite.seeds": (0, 1, 2, 3), "suite.methods": ("vpt",)}
    summary = write(tmp_path, lambda task, method, seed: (66.0, 80.0, 82.0, 81.0)[seed], settings)
    page = (tmp_path / "table.md").read_text()
    assert summary[VTAB[0], "vpt"]["mean"] == "77.25" and "seed 0 is an outlier" in page
    assert page.count("is an outlier") == 1 and all(
        f"[{n}.00](runs/" in page for n in (66, 80, 82, 81)
    )


@pytest.mark.parametrize(
    "change",
    [
        {"image_size": 112},
        {"blocks": 6},
        {"backbone": {"name": "mae_b16"}},
        {"data": {"fingerprint": "a", "variant": "vtab-1k-jpeg", "official": True}},
        {"data": {"fingerprint": "a", "variant": "tfds", "official": False}},
    ],
)
def test_published_figures_stand_only_beside_their_own_set_up(tmp_path, change):
    write(tmp_path, papers, {"suite.tasks": VTAB[:1]}, **change)
    assert "(published)" not in (tmp_path / "table.md").read_text()


def test_data_variants_are_never_mixed(tmp_path):
    jpeg = {"fingerprint": "a", "variant": "vtab-1k-jpeg", "official": True}
    write(tmp_path, papers, {"suite.tasks": VTAB[:1]}, data=jpeg)
    with pytest.raises(UserError, match="never mixes"):
        write(
            tmp_path, lambda task, *_: 1.0 if task == VTAB[1] else None, {"suite.tasks": VTAB[:2]}
        )


@pytest.fixture(scope="module")
def odd_suite(tmp_path_factory):
    path = tmp_path_factory.mktemp("odd")
    settings = {"suite.tasks": tuple(f"/data/{name}" for name in ODD)}
    settings["suite.arms"] = {"vpt": {}, ODD[0]: {"method": "lora"}}
    write(path, lambda task, method, seed: 50.0 + seed + len(method), settings)
    return path


def test_names_stay_text_in_csv_and_markdown(odd_suite):
    lines = (odd_suite / "results.csv").read_text(encoding="utf-8").splitlines()
    assert {row["task"] for row in csv.DictReader(lines)} == {*ODD, f"'{ODD[2]}"} - {ODD[2]}
    page = (odd_suite / "table.md").read_text(encoding="utf-8")
    assert r"| =\$x^2\$ #{\[\|\~\\ |" in page and "<script>" not in page


@pytest.mark.heavy
def test_the_latex_compiles(odd_suite):
    typeset = viewers.compile_latex(odd_suite / "table.tex")
    assert "5% R&D" in typeset and "<script>alert(1)" in typeset and "(U+732B)" in typeset
    assert "<script>alert(1)" in viewers.compile_latex(odd_suite / "paper.tex")
    everything = odd_suite / "signs.tex"
    everything.write_text(text.latex("".join(map(chr, range(1, 400)))), encoding="utf-8")
    assert "ABCDEFG" in viewers.compile_latex(everything)


@pytest.mark.heavy
def test_the_page_opens_and_its_numbers_lead_to_their_runs(odd_suite):
    with viewers.browse(odd_suite / "report.html") as page:
        assert all(name in page.inner_text("body") for name in ODD)
        targets = page.eval_on_selector_all("a", "links => links.map(a => a.getAttribute('href'))")
    assert (odd_suite / targets.pop(0)).read_bytes().startswith(b"%PDF")
    assert len(targets) == 24 and all((odd_suite / t / "result.json").is_file() for t in targets)


@pytest.mark.parametrize(("seeds", "spread"), [(3, 2), (3, 3), (5, 3)])
def test_few_cells_of_ordinary_seeds_get_the_outliers_mark(seeds, spread):
    cells = np.random.default_rng(0).normal(70, spread, (2000, seeds))
    assert np.mean([bool(means.outliers(dict(enumerate(cell)))) for cell in cells]) < 0.05


def test_every_table_says_what_trained(tmp_path):
    write(tmp_path, papers, {"suite.tasks": ("vtab/svhn", "vtab/dtd"), "recipe": "release"})
    for name, tables in {"table.md": 2, "table.tex": 2, "paper.tex": 3, "report.html": 2}.items():
        page = (tmp_path / name).read_text(encoding="utf-8")
        assert page.count("every method trains deep prompts, SSF (on SVHN)") == tables
        assert page.count("prompts: 1, 10; augmentation: none, d4;") == tables
    write(tmp_path, papers, {"suite.tasks": VTAB[:1], "suite.methods": ("vpt", "pib", "full")})
    sentence = "VPT-Deep and PIB train deep prompts; Full trains the backbone."
    assert sentence in (tmp_path / "paper.tex").read_text(encoding="utf-8")


def body(table):
    rows = (line.removesuffix(r" \\").split(" & ") for line in table.splitlines() if " & " in line)
    return {row[0]: row[1:] for row in rows}


def test_the_papers_table_has_methods_as_rows_and_no_warning(tmp_path):
    def score(task, method, seed):
        if (task, method, seed) == ("vtab/kitti", "vpt", 0):
            return None
        return PUBLISHED["PIB" if method == "pib_routed" else "VPT-Deep"][task] + seed - 1

    settings = {
        "suite.tasks": VTAB[::-1],
        "suite.names": {"pib_routed": "Ours"},
        "suite.label": "a",
    }
    write(tmp_path, score, settings, trainable_parameters=1_234_567)
    first, second, _ = (
        (tmp_path / "paper.tex").read_text(encoding="utf-8").split(r"\begin{table*}")[1:]
    )
    rows = body(first)
    assert r"\label{tab:a}" in first and r"\multicolumn{8}{c}{Natural}" in first
    assert "CIFAR-100" in rows["Method"][1] and "lacks" not in first + second
    assert rows["Ours"][:2] == ["1.23", r"\textbf{80.2}"] and rows["VPT-Deep"][1] == "78.8"
    assert rows["VPT-Deep"][-3:] == ["--"] * 3 and rows["Ours"][-2:] == ["77.3", "75.2"]
    assert rows["Full (published)"][-2:] == ["69.0", "65.6"]
    assert body(second)["Ours"][0] == r"\textbf{82.98}{\scriptsize$\pm$1.00}"


def test_the_ladder_marks_the_parts_of_each_row(tmp_path):
    write(tmp_path, papers, read_config("ladder"))
    rows = body((tmp_path / "paper.tex").read_text(encoding="utf-8").split(r"\begin{table*}")[2])
    assert rows["Method"][:5] == ["Comp.", "Suff.", "Path", "Routing", "Natural"]
    assert [row.count(r"$\bullet$") for row in rows.values()][-5:] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"suite.label": "a}b"}, "letters, digits"), ({"suite.names": {"vptt": "A"}}, "mean 'vpt'")],
)
def test_a_label_or_name_that_would_go_wrong(tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        SuiteFolder(tmp_path).extended_by(make_plan({"data.source": "demo/digits"} | settings))


def test_a_score_of_zero_is_in_the_plot(tmp_path):
    plan, folder = make_plan({"data.source": "demo/digits"}), SuiteFolder(tmp_path)
    for trial in plan.search(plan.cells()[0]):
        folder.run(trial).write("result.json", RECORD | {"val_accuracy": 0.0, "val_score": 0.0})
    assert [*plots.search_lines(Results(folder, plan))["demo/digits"]["vpt"].values()] == [[0]] * 3


def test_a_method_keeps_its_look_and_a_long_title_wraps():
    few, many = figures.styles(["pib_routed"]), figures.styles(["mine", "vpt", "pib_routed", "b"])
    assert few["pib_routed"] == many["pib_routed"]
    assert len({style["color"] for style in many.values()}) == 4
    lines = figures.wrap("a_very_long_name_" * 20, 26).splitlines()
    assert len(lines) == 3 and max(map(len, lines)) == 26
