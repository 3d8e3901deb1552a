"""New photos arrive: the inherited split, `pib compare` and `pib refit`."""

import csv
import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import toys
import viewers
from data.pictures import table_of
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats

import pib_jax
from pib_jax.analysis import compare_page
from pib_jax.analysis.compare import Comparison
from pib_jax.data import splits
from pib_jax.evaluation.probe import SEARCHED_C
from pib_jax.export import int8
from pib_jax.main import main
from pib_jax.pipeline.request import run_config
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets.classification import Classification, ClassScores


def add_photos(folder, names, count, seed):
    """Noisy enough that a toy model makes mistakes."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = rng.integers(0, 200, (16, 16, 3), np.uint8)
            pixels[..., "abc".index(name)] += np.uint8(rng.integers(0, 40))
            Image.fromarray(pixels).save(folder / name / f"{seed}_{number}.png")


def places(run):
    rows = pq.read_table(run / "images.parquet").to_pylist()
    return {row["path"]: row["split"] for row in rows}


@pytest.fixture(scope="module")
def weeks(tmp_path_factory, toy_settings):
    """Week 2 has more photos of b and c, and a new class that sorts first."""
    top = tmp_path_factory.mktemp("weeks")
    settings = toy_settings | {"data.source": top / "photos", "data.val_fraction": 0.25}
    add_photos(top / "photos", "bc", 40, 1)
    assert main(toys.flags(settings, top / "week1")) == 0
    add_photos(top / "photos", "abc", 30, 2)
    assert main(toys.flags(settings | {"train.init_from": top / "week1"}, top / "week2")) == 0
    return top, settings


def test_the_old_images_keep_their_split_and_the_new_ones_fill_all_three(weeks):
    old, new = (places(weeks[0] / name) for name in ("week1", "week2"))
    assert old.items() <= new.items() and len(new) == 170
    added = {(name[0], split) for name, split in new.items() if name not in old}
    assert added == {(name, split) for name in "abc" for split in ("train", "val", "test")}


@pytest.mark.parametrize("released", [False, True], ids=["now", "without digests"])
def test_renamed_edited_and_copied_images_do_not_leak(weeks, tmp_path, released):
    (top, settings), photos = weeks, shutil.copytree(weeks[0] / "photos", tmp_path / "photos")
    first, old = shutil.copytree(top / "week1", tmp_path / "week1"), places(top / "week1")
    if released:
        np.save(first / "seen_images.npy", RunFolder(first).images.seen())
        saved = {split: [n for n in old if old[n] == split] for split in set(old.values())}
        rule = {"format_version": 1, "seed": 0, "val_fraction": 0.25, "test_fraction": 0.15}
        (first / "split.json").write_text(json.dumps(rule | {"splits": saved}))
        (first / "images.parquet").unlink()
    train, test = ([n for n in old if old[n] == s and n[0] == "b"] for s in ("train", "test"))
    for name in train[:8]:
        (photos / name).rename(photos / f"{name}.renamed.png")
    for name in train[8:16]:
        Image.open(photos / name).point(lambda v: 255 - v).save(photos / name)
    shutil.copy(photos / train[16], photos / test[0])
    Image.open(photos / train[17]).resize((32, 32), Image.Resampling.NEAREST).save(
        photos / "b/large.png"
    )
    changes = {"data.source": photos, "train.init_from": first, "train.epochs": 1}
    assert main(toys.flags(settings | changes, tmp_path / "week2")) == 0
    new = places(tmp_path / "week2")
    suspects = [*(f"{name}.renamed.png" for name in train[:8]), *train[8:], test[0]]
    assert {new[name] for name in suspects} == {"train"}
    assert {new[name] for name in test[1:]} == {"test"}
    assert {new[name] for name in old if old[name] == "val"} == {"val"}


@given(
    st.lists(
        st.tuples(st.sampled_from(["", "train", "val", "test"]), st.integers(0, 15)), min_size=1
    )
)
def test_no_group_is_divided_and_no_image_moves_towards_the_test(rows):
    old, groups = [place for place, _ in rows], np.array([group for _, group in rows])
    new = splits.extend(table_of(groups % 2, groups), old, splits.SplitRule())
    parts = {split: np.flatnonzero(new == split) for split in ("train", "val", "test")}
    assert sorted(np.concatenate(list(parts.values()))) == list(range(len(rows)))
    order = ["train", "val", "test", ""]
    for split, members in parts.items():
        assert not np.isin(np.delete(groups, members), groups[members]).any()
        assert all(order.index(split) <= order.index(old[member]) for member in members)


def test_compare_matches_the_two_models_own_predictions(weeks, tmp_path, capsys):
    top, output = weeks[0], tmp_path / "out"
    names = sorted(name for name, split in places(top / "week2").items() if split == "test")
    paths, truth = [top / "photos" / n for n in names], np.array([n[0] for n in names])
    before, after = (np.array(pib_jax.load(top / w).predict(paths)) for w in ("week1", "week2"))
    runs = [str(top / "week1"), str(top / "week2")]
    capsys.readouterr()
    assert main(["compare", *runs, "--json", f"--output={output}"]) == 0
    record, shared = json.loads(capsys.readouterr().out), truth != "a"
    mended, broken = (
        int((shared & (x != truth) & (y == truth)).sum())
        for x, y in ((before, after), (after, before))
    )
    pair = record["shared_classes"]
    assert (pair["images"], pair["mended"], pair["broken"]) == (shared.sum(), mended, broken)
    assert pair["p_value"] == pytest.approx(stats.binomtest(mended, mended + broken).pvalue)
    restricted = np.array(["b", "c"])[
        pib_jax.load(top / "week2").predict_proba(paths)[:, 1:].argmax(1)
    ]
    expected = 100 * np.mean((restricted == truth)[shared])
    assert record["shared_choices"]["accuracy"][1]["percent"] == pytest.approx(expected)
    overall = [rate["percent"] for rate in record["all_classes"]["accuracy"]]
    assert overall == pytest.approx([100 * np.mean(one == truth) for one in (before, after)])
    assert record["by_class"]["a"]["known"] == [False, True] and record["left_out"] == 170 - len(
        names
    )
    rows = csv.DictReader((output / "changes.csv").read_text().splitlines())
    changed = {(n, x, y) for n, x, y in zip(names, before, after, strict=True) if x != y}
    assert {(row["path"], row["before"], row["after"]) for row in rows} == changed

    assert main(["compare", *runs[::-1], f"--data={top / 'photos'}"]) == 0
    shown = capsys.readouterr().out
    assert f"{broken} mended and {mended} broken" in shown and "unknown" in shown
    assert f"{len(names)} images of photos could be scored fairly" in shown


def test_compare_takes_images_in_memory_and_operating_points(own_run, finished_run, toy_settings):
    paths, labels = toys.listed(toy_settings["data.source"], "test")
    model, names = pib_jax.load(own_run), np.array(toys.CLASSES)[labels]
    cost = model.threshold(0.7, all_but=toys.CLASSES[0])["operating_point"]["cost"]
    record = model.compare(finished_run, paths, names)
    assert record["changed"] == [] and record["all_classes"]["p_value"] == 1
    assert record["operating_points"][0]["cost"] == cost and record["operating_points"][1] is None


def test_a_refit_learns_from_everything(weeks, tmp_path, capsys, refused):
    top, final = weeks[0], tmp_path / "final"
    source = pib_jax.load(shutil.copytree(top / "week2", tmp_path / "week2"))
    for _ in range(2):
        assert main(["refit", str(source.workdir), f"--workdir={final}", "--cross_validate=0"]) == 0
        assert "it learnt from all of the images" in capsys.readouterr().out
    model = pib_jax.load(final)
    assert (
        model.result["data"]["images"] == {"train": 170}
        and len(RunFolder(final).bank().labels) == 170
    )
    assert model.result["epochs"] == source.result["selected_epoch"]
    assert model.result["test_accuracy"] is None

    assert "no test split" in refused("evaluate", final)
    assert "every image" in refused("compare", source.workdir, final)
    assert "no validation images" in refused("refit", final, f"--workdir={tmp_path / 'again'}")
    by_hand = weeks[1] | {"train.refit_of": source.workdir, "seed": 5}
    assert "pib refit RUN" in refused(*toys.flags(by_hand, tmp_path / "again"))
    folder = model.export(tmp_path / "model", ["onnx_int8"], int8_tolerance=100)
    assert "170 training images" in (folder / "README.md").read_text()
    assert (
        str(tmp_path)
        not in (folder / "README.md").read_text() + (folder / "model.json").read_text()
    )


def test_a_refit_is_scored_on_the_images_that_its_start_never_met(weeks, tmp_path):
    source, old = pib_jax.load(weeks[0] / "week2"), places(weeks[0] / "week1")
    model = source.refit(tmp_path / "final")
    rows = pq.read_table(model.workdir / "images.parquet").to_pylist()
    assert {row["split"] for row in rows} == {"train"} and model.result["temperature"] != 1
    assert all((row["fold"] is None) == (old.get(row["path"], "test") != "test") for row in rows)
    assert model.threshold(0.7, of="a", force=True)["operating_point"]["val_images"] == 30
    assert source.compare(model)["all_classes"]["images"] == source.result["test_images"]


def test_a_refit_of_a_probe_in_memory_is_the_probe_on_all_images(toy_settings, tmp_path):
    paths, labels = toys.listed(toy_settings["data.source"], "test")
    settings = {k: v for k, v in toy_settings.items() if k != "data.source"}
    settings |= {"probe_only": True, "data.balanced": False}
    source = pib_jax.fit(paths, labels, workdir=tmp_path / "run", **settings)
    features, trained = source.embed(paths), places(source.workdir)
    rows = np.array([trained[str(path)] == "train" for path in paths])

    def gap(model, rows, c):
        kernel = Classification(toys.CLASSES).fit_head(features[rows], labels[rows], c, False)[
            "kernel"
        ]
        return np.abs(kernel - model.variables["head"]["kernel"]).max() / np.abs(kernel).max()

    c = min(SEARCHED_C, key=lambda c: gap(source, rows, c))
    assert gap(source.refit(tmp_path / "final"), slice(None), c) < 0.02


def test_a_refit_repeats_only_the_epochs_that_were_kept(own_run):
    folder, refit = RunFolder(own_run), {"train.refit_of": own_run}
    folder.record(folder.settings() | {"train.solve_head": True}, folder.inputs())
    for kept in (folder.result()["epochs"], 1):
        folder.write("result.json", (result := folder.result()) | {"selected_epoch": kept})
        train = run_config(refit).train
        assert (train.epochs, train.solve_head) == (kept, kept == result["epochs"])
    folder.record(folder.settings() | {"data.shots": 4}, folder.inputs())
    with pytest.raises(pib_jax.UserError, match="shots"):
        run_config(refit)


@pytest.mark.heavy
def test_the_comparison_page(weeks, tmp_path):
    record = pib_jax.load(weeks[0] / "week1").compare(weeks[0] / "week2", output=tmp_path)
    with viewers.browse(tmp_path / "comparison.html") as page:
        assert page.locator("img").count() == len(record["changed"]) > 0
        assert "McNemar" in page.inner_text("body")


@pytest.mark.parametrize("source", ["refit", "trainval", "no val now"])
def test_what_the_old_run_learnt_from_only_trains(weeks, tmp_path, capsys, source):
    top, settings = weeks[0], weeks[1] | {"train.epochs": 1}
    old, learnt = tmp_path / "old", {"train", "val", *["test"] * (source == "refit")}
    if source == "refit":
        pib_jax.load(top / "week2").refit(old)
    elif source == "trainval":
        assert main(toys.flags(settings | {"data.train_split": "trainval"}, old)) == 0
    else:
        old, settings = top / "week2", settings | {"data.val_fraction": 0}
    add_photos(photos := shutil.copytree(top / "photos", tmp_path / "photos"), "abc", 8, 3)
    changes = {"data.source": photos, "train.init_from": old}
    assert main(toys.flags(settings | changes, tmp_path / "new")) == 0
    new = places(tmp_path / "new")
    assert {new[name] for name, split in places(old).items() if split in learnt} == {"train"}
    assert "may be too high" not in capsys.readouterr().err


def test_a_refit_of_data_with_its_own_split_knows_its_images_and_its_source(
    own_run, toy_settings, tmp_path, capsys
):
    final, data = (
        pib_jax.load(own_run).refit(tmp_path / "final", cross_validate=0),
        toy_settings["data.source"],
    )
    assert main(["evaluate", str(final.workdir), f"--data={data}"]) == 0
    assert "203 of these 203 images are not new" in capsys.readouterr().err
    assert main(toys.flags(toy_settings | {"train.init_from": final.workdir}, tmp_path / "on")) == 0
    assert "none of the 203 test images is new to the model" in capsys.readouterr().out
    overlaps = toys.result(tmp_path / "on")["overlaps"]
    assert [(one["split"], one["images"]) for one in overlaps] == [("val", 13), ("test", 203)]
    assert not int8.sample(final._run, final._run.dataset(data)).held_out


def test_the_verdict_follows_the_groups_that_the_test_counts():
    """One burst of 30 images is mended, and 10 separate images are broken."""
    first = np.arange(40) >= 30
    groups, labels = np.maximum(np.arange(40), 29), np.ones(40, int)
    scores = [
        ClassScores(np.eye(2)[right.astype(int)], labels, groups=groups)
        for right in (first, ~first)
    ]
    pair = Comparison((), "", (), None, None, scores, 0)._paired(np.ones(40, bool))
    said = "1 mended and 10 broken, counting groups. The second run is worse by groups"
    assert said in compare_page._verdict("", pair)
    assert pair["p_value"] == stats.binomtest(1, 11).pvalue and pair["difference"] == 50
