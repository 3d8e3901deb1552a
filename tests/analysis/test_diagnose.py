"""Diagnostics, against NumPy and a textbook ViT that really concatenates its prompts."""

import csv
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
import toys
import viewers
from PIL import Image
from scipy import special, stats
from scipy.spatial import distance

from pib_jax.analysis import findings, layers, observe, subjects
from pib_jax.analysis.corruptions import CORRUPTIONS, Corrupted
from pib_jax.analysis.diagnose import Sample, measure_layers
from pib_jax.analysis.options import Options
from pib_jax.data.dataset import ArraySource, Subset
from pib_jax.main import main
from pib_jax.pipeline.restore import restore

QUICK = ("--images=40", "--robustness_images=8", "--devices=1")


def train(settings, workdir):
    assert main(toys.flags(settings, workdir)) == 0
    return workdir


def rows(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def pixels_of(source):
    return np.stack([np.array(source[index][0]) for index in range(len(source))])


def prompts_of(run):
    return {int(name[5:]): slot["tokens"] for name, slot in run.trainable["prompts"].items()}


def plain_layers(run, pixels):
    images = np.float32(pixels / 127.5 - 1)
    _, outputs = jax.jit(toys.plain_vit)(toys.vit_weights(), images, prompts_of(run))
    return [np.float64(x) for x in outputs]


def plain_logits(weights, at, tokens, prompts):
    """[B, H, K, K], from tokens with the prompts joined on."""
    x = np.concatenate([tokens, np.broadcast_to(prompts, (len(tokens), *prompts.shape))], axis=1)
    x = stats.zscore(x, axis=-1) * np.sqrt(x.var(-1) / (x.var(-1) + weights["eps"]))[..., None]
    x = x * weights[f"{at}.norm1.weight"] + weights[f"{at}.norm1.bias"]
    qkv = x @ weights[f"{at}.attn.qkv.weight"].T + weights[f"{at}.attn.qkv.bias"]
    query, key, _ = qkv.reshape(*x.shape[:2], 3, toys.HEADS, -1).transpose(2, 0, 3, 1, 4)
    return query @ key.swapaxes(-1, -2) / np.sqrt(query.shape[-1])


def scatter(pooled, labels):
    groups = [pooled[labels == label] for label in np.unique(labels)]
    within = np.mean([len(g) * g.var(axis=0).sum() for g in groups if len(g) > 1])
    return within, 2 * distance.pdist([g.mean(axis=0) for g in groups], "sqeuclidean").sum()


def compression(tokens):
    unit = tokens / np.linalg.norm(tokens, axis=-1, keepdims=True)
    return np.array([2 * np.square(np.triu(h.T @ h / len(h), 1)).sum() for h in unit])


def cka(x, y):
    """Through the centred Gram matrices, where the product goes through the covariances."""
    centre = np.eye(len(x)) - 1 / len(x)
    a, b = (centre @ z @ z.T @ centre for z in (x, y))
    return (a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.fixture(scope="module")
def sample(finished_run):
    """Two whole groups of 256, and 18 images more."""
    splits = restore(finished_run).dataset().splits
    return Sample("test", Subset(splits["test"], np.arange(530) * 7 % 203), splits["train"])


@pytest.mark.parametrize(("batch", "devices"), [(32, 1), (300, 1), (20, 4)])
def test_every_score_matches_numpy(finished_run, sample, batch, devices):
    run = restore(finished_run, {"train.batch_size": batch, "train.devices": devices})
    measured = measure_layers(run, run.engine, run.trainable, sample, "")
    labels, (first, last) = sample.held_out.labels, plain_layers(run, pixels_of(sample.held_out))
    learnt = plain_layers(run, pixels_of(sample.train))
    for index, tokens in enumerate((first, last)):
        pooled, c = tokens[:, 0], compression(tokens)
        groups = [slice(0, 256), slice(256, 512)]
        within, between = np.transpose([scatter(pooled[g], labels[g]) for g in groups])
        centres = [learnt[index][sample.train.labels == k, 0].mean(axis=0) for k in range(3)]
        expected = {
            "trajectory": 1 - np.mean(list(map(distance.cosine, pooled, last[:, 0]))),
            "redundancy": c.mean() / (16 * 15),
            "separability": np.mean(between / within),
            "path_score": np.mean(1 / (np.array([c[g].mean() for g in groups]) + within / between)),
            "cka": cka(pooled, last[:, 0]),
            "ncm_accuracy": 100 * np.mean(distance.cdist(pooled, centres).argmin(axis=1) == labels),
        }
        assert {k: measured.scores[k][index] for k in expected} == pytest.approx(expected, rel=1e-4)
    assert measured.scores["trajectory"][-1] == pytest.approx(1) and measured.images == 530

    logits = plain_logits(toys.vit_weights() | {"eps": 1e-6}, "blocks.1", first, prompts_of(run)[1])
    weights, picture = special.softmax(logits, axis=-1), measured.pictures[1]
    entropy, share = (measured.scores[name][1] for name in ("attention_entropy", "prompt_share"))
    assert entropy == pytest.approx(stats.entropy(weights[:, :, :5], axis=-1).mean(), rel=1e-5)
    assert share == pytest.approx(weights[:, :, :5, 5:].sum(axis=-1).mean(), rel=1e-5)
    np.testing.assert_allclose(picture.logits, logits[:256].mean(axis=(0, 1)), atol=1e-4)
    np.testing.assert_allclose(
        picture.focus.reshape(6, 4), weights[:6, :, 0, 1:5].mean(axis=1), atol=1e-5
    )
    np.testing.assert_allclose(
        picture.prompt_maps.reshape(6, 4), weights[:6, :, 5:, 1:5].mean(axis=(1, 2)), atol=1e-5
    )
    by_prompt = weights[:256, :, 5:, 1:5].mean(axis=(0, 1))
    np.testing.assert_allclose(picture.by_prompt, by_prompt, atol=1e-5)


def test_uniform_attention_has_the_entropy_of_its_keys(toy_settings, sample, tmp_path):
    weights = toys.vit_weights()
    for name in (name for name in weights if "qkv" in name):
        weights[name][: toys.WIDTH] = 0  # No query, and so no preference.
    backbone = toys.write_checkpoint(tmp_path / "vit", weights)
    run = restore(
        train(toy_settings | {"model.backbone": backbone}, tmp_path / "run"),
        {"train.devices": 1, "train.batch_size": 32},
    )
    scores = measure_layers(run, run.engine, run.trainable, sample, "").scores
    np.testing.assert_allclose(scores["attention_entropy"], np.log(5 + 3), rtol=1e-6)
    np.testing.assert_allclose(scores["prompt_share"], 3 / 8, rtol=1e-6)


@pytest.fixture(scope="module")
def swin_run(toy_settings, swin, tmp_path_factory):
    return train(toy_settings | {"model.backbone": swin}, tmp_path_factory.mktemp("swin_run"))


def test_swins_prompt_maps_match_joined_prompts_in_shifted_windows(swin_run, sample):
    run, pixels = restore(swin_run), pixels_of(sample.train)[:2]

    def look(frozen, pixels):
        output, seen = run.engine.model.record(frozen, run.trainable, pixels)
        return output.layers[0].tokens, observe.prompt_maps(seen[1], 4, run.engine.model.input)

    tokens, maps = jax.jit(look)(run.engine.frozen, pixels)
    grid, expected = np.reshape(tokens, (2, 4, 4, 8)), np.zeros((2, 3, 4, 4))
    for ys in ((1, 2), (3, 0)):
        for xs in ((1, 2), (3, 0)):
            window = np.stack([grid[:, y, x] for y in ys for x in xs], axis=1)
            weights = toys.swin_weights() | {"eps": 1e-5}
            logits = plain_logits(weights, "layers.0.blocks.1", window, prompts_of(run)[1])
            seen = special.softmax(logits, axis=-1)[:, :, 4:, :4].mean(axis=1)
            expected[:, :, *np.ix_(ys, xs)] = seen.reshape(2, 3, 2, 2)
    np.testing.assert_allclose(maps, expected, atol=1e-5)


def test_memory_does_not_grow_with_the_images():
    def stream(batches):
        rng = np.random.default_rng(0)
        for _ in range(batches):
            block = observe.Block(rng.normal(size=(54, 64)), *rng.random((3, 54)))
            yield [block, block], {}, rng.integers(0, 3, 54)

    peaks = []
    for batches in (10, 10, 100):
        tracemalloc.start()
        layers.measure(stream(batches), [np.eye(3, 64)] * 2)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


def test_thirds():
    np.testing.assert_array_equal(findings.thirds(np.arange(12.0)[None]), [[1.5, 5.5, 9.5]])
    np.testing.assert_array_equal(
        findings.thirds(np.array([[np.nan] * 3 + [1, 2, 4]])), [[np.nan, np.nan, 3]]
    )


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corruptions_are_seeded_and_grow(kind):
    cloud = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 12, 3), np.uint8))
    source = ArraySource([cloud.resize((64, 64))] * 2, [0, 1])
    damaged = [pixels_of(Corrupted(source, kind, level, 0)) for level in CORRUPTIONS[kind][2]]
    harm = [np.abs(pixels.astype(int) - pixels_of(source)).mean() for pixels in damaged]
    assert 0 < harm[0] < harm[1] < harm[2]
    again = Corrupted(source, kind, CORRUPTIONS[kind][2][0], 0)
    np.testing.assert_array_equal(again[1][0], damaged[0][1])  # Also when read out of order.


@pytest.fixture(scope="module")
def report(toy_settings, tmp_path_factory):
    """Of runs and a class named like HTML."""
    folder = tmp_path_factory.mktemp("diagnosis")
    data = shutil.copytree(toy_settings["data.source"], folder / "a_b & <i>c")
    (data / "classes.txt").write_text("<script>\n$\\frac$\n_blue")
    variants = {"<script>": {}, "seed1": {"seed": 1}, "vpt": {"method": "vpt"}}
    variants |= {"linear": {"method": "linear"}, "slow": {"train.learning_rate": 0.001}}
    runs = [
        train(toy_settings | {"data.source": data} | more, folder / name)
        for name, more in variants.items()
    ]
    assert main(["diagnose", *map(str, runs), f"--output={folder / 'out'}", *QUICK]) == 0
    return folder / "out"


def test_the_files_of_a_diagnosis(report):
    table = rows(report / "layers.csv")
    assert list(table[0])[:7] == ["run", "layer", *layers.SCORES[:5]] and len(table) == 5 * 2
    named = {"pib_routed (learning_rate=0.03)", "pib_routed (learning_rate=0.001)"}
    assert named < {row["method"] for row in table}
    linear = [row["redundancy"] for row in table if row["run"].endswith("linear")]
    assert linear == [row["redundancy"] for row in rows(report / "reference.csv")]
    seeds = [float(row["cka"]) for row in table[:4:2]]
    (band,) = (
        row
        for row in rows(report / "figures" / "1-layers.csv")
        if (row["score"], row["series"], row["layer"]) == ("cka", table[0]["method"], "1")
    )
    assert [float(band[k]) for k in ("low", "mean", "high")] == [
        min(seeds),
        np.mean(seeds),
        max(seeds),
    ]
    clean, noisy, *_ = damaged = rows(report / "robustness.csv")
    share = 100 * float(noisy["accuracy"]) / float(clean["accuracy"])
    assert len(damaged) == 5 * 16 and float(noisy["share_of_clean"]) == pytest.approx(share)
    page = (report / "report.html").read_text("utf-8")
    assert "needs three seeds" in page and ">apart<" not in page
    assert len(list((report / "figures").iterdir())) == 10 * 3
    assert (report / "figures" / "1-prompt_maps.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.heavy
def test_the_report_opens_offline_and_names_stay_text(report):
    with viewers.browse(report / "report.html") as page:
        assert "<script>" in page.inner_text("td:nth-child(4)") and "a_b & <i>c" in page.inner_text(
            "body"
        )
        assert page.locator("figure").count() == 10 and page.locator("i").count() == 0
    assert "Separability" in viewers.compile_latex(report / "thirds.tex")


@pytest.mark.parametrize("method", ["pib_routed", "vpt_shallow"])
@pytest.mark.heavy
def test_swin(toy_settings, swin, swin_run, tmp_path, method):
    run = swin_run
    if method != "pib_routed":
        run = train(toy_settings | {"model.backbone": swin, "method": method}, tmp_path / "run")
    assert (
        main(["diagnose", str(run), f"--output={tmp_path}", *QUICK, "--robustness_images=0"]) == 0
    )
    table = rows(tmp_path / "layers.csv")
    assert [row["trajectory"] and round(float(row["trajectory"]), 6) for row in table] == [
        "",
        "",
        1,
    ]
    assert all(0 < float(r["attention_entropy"]) < np.log(4 + 3) and float(r["cka"]) for r in table)


@pytest.mark.heavy
def test_a_suite_is_grouped_by_method_and_task(toy_settings, tmp_path, refused):
    other = toys.write_lists(tmp_path / "other", (("train800", 48), ("val200", 13), ("test", 20)))
    plan = {"suite.tasks": f"{toy_settings['data.source']},{other}", "suite.seeds": "0,1"}
    assert main(["suite", *toys.flags(toy_settings | plan, tmp_path / "suite")]) == 0
    command = ["diagnose", str(tmp_path / "suite"), f"--output={tmp_path / 'out'}", *QUICK]
    assert main([*command, "--robustness_images=0", "--layers=2", "--labels=vpt=Theirs"]) == 0
    assert "Theirs" in (tmp_path / "out" / "thirds.tex").read_text()
    one, other, both = (
        {(r["series"], r["layer"], r["query"], r["key"]): float(r["logit"]) for r in rows(file)}
        for file in sorted(tmp_path.glob("out/figures/*-logits.csv"))
    )
    assert both == pytest.approx({place: (one[place] + other[place]) / 2 for place in one})
    assert {place[:2] for place in both} == {
        (s, "2") for s in ("bare backbone", "Theirs", "pib_routed")
    }
    summary = {
        (row["panel"].split(", ")[1], row["method"])
        for row in rows(tmp_path / "out" / "thirds.csv")
    }
    assert len(summary) == 3 * 3 and ("all tasks", "vpt") in summary and ("other", "vpt") in summary
    runs = sorted((tmp_path / "suite" / "runs").glob("*/vpt/final-seed0*"))
    assert "different data" in refused("diagnose", *runs, f"--output={tmp_path / 'out'}")


def test_a_panel_takes_a_groups_name_only_as_far_as_it_has_its_tasks(finished_run):
    def panels(*names):
        runs = [(finished_run, f"vtab/{name}", "vpt", "vpt") for name in names]
        return {subject.panel.partition(", ")[2] for subject in subjects.from_suite(runs)}

    assert panels("dtd", "kitti", "dmlab") == {"vtab/dtd", "Structured (2 of 8 tasks)"}
    assert panels("patch_camelyon", "eurosat", "resisc45", "diabetic_retinopathy") == {
        "Specialized"
    }
    assert observe.pictured_blocks(12) == (0, 3, 7, 11)


def test_what_cannot_be_diagnosed_is_refused(finished_run, tmp_path, refused):
    run, output = shutil.copytree(finished_run, tmp_path / "run"), f"--output={tmp_path / 'out'}"
    assert "--backbone=PATH" in refused("diagnose", run, output, "--backbone=/no/such/model")
    assert "at least 0" in refused("diagnose", run, output, "--images=-1")
    assert "has only 2" in refused("diagnose", run, output, "--layers=1,3")
    assert "name in --labels" in refused("diagnose", run, output, "--labels=vpt=VPT")
    (tmp_path / "layers.csv").write_text("mine")
    assert "did not write it" in refused("diagnose", run, f"--output={tmp_path}")
    (run / "result.json").unlink()
    assert "has not finished" in refused("diagnose", run, output)
    assert not (tmp_path / "out").exists() and Options().overrides()["train.precision"] == "float32"
