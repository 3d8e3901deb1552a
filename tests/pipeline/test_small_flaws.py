"""A patch head as a candidate, on long images of which one patch is flawed."""

import json
import os

import numpy as np
import pytest
import toys
import viewers
from PIL import Image

import pib_jax
from pib_jax.export import classify
from pib_jax.main import main

HEIGHT, WIDTH = 16, 192


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    """The folder, and the left and top of each flaw by its image's path."""
    folder, rng, flaws = tmp_path_factory.mktemp("strips") / "data", np.random.default_rng(0), {}
    for split, count in (("train", 120), ("val", 40), ("test", 40)):
        for number in range(count):
            pixels = np.uint8(rng.integers(0, 40, (HEIGHT, WIDTH, 3)) + rng.integers(60, 160))
            name = f"{split}/{'flawed' if number % 2 else 'sound'}/{split}{number}.png"
            if number % 2:
                left, top = flaws[name] = 8 * rng.integers((WIDTH // 8, HEIGHT // 8))
                pixels[top : top + 8, left : left + 8 : 2] += np.uint8(50)
                pixels[top : top + 8, left + 1 : left + 8 : 2] -= np.uint8(50)
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / name)
    return folder, flaws


@pytest.fixture(scope="module")
def settings(strips, toy_settings):
    patches = {"train.patch_probe": f"{HEIGHT}x{WIDTH}", "data.tile_size": 64, "train.report": True}
    given = {"data.source": str(strips[0]), "train.probe": True, "train.keep_probe": True}
    return toy_settings | patches | given


@pytest.fixture(scope="module")
def model(settings, tmp_path_factory):
    run = tmp_path_factory.mktemp("flaws") / "run"
    assert main(toys.flags(settings, run)) == 0
    return pib_jax.load(run)


def test_the_patch_head_beats_the_whole_image(model):
    result = model.result
    assert (result["model"]["file"], result["image_size"], result["blocks"]) == (
        "patches.safetensors",
        "16x192",
        1,
    )
    assert (
        result["test_accuracy"] == model.evaluate()["accuracy"] >= 95
        and result["probe"]["accuracy"] < 75
    )
    assert "with a patch head" in repr(model)


def test_its_scores_are_the_heat_map_here_and_in_onnx(model, strips, tmp_path):
    paths = sorted(strips[0].glob("test/flawed/*"))[:4]
    card = json.loads(
        (
            model.export(tmp_path, ["onnx", "onnx_int8", "stablehlo"], int8_tolerance=10)
            / "model.json"
        ).read_text()
    )
    assert (card["preprocessing"]["tiles"]["rows"], card["preprocessing"]["tiles"]["columns"]) == (
        1,
        3,
    )
    found = classify.Classifier(tmp_path).run(model.preprocess(paths))
    np.testing.assert_allclose(found["probabilities"], model.predict_proba(paths), atol=1e-4)
    for path, scores, one in zip(paths, found["patch_scores"], model.explain(paths), strict=True):
        left, top = strips[1][path.relative_to(strips[0]).as_posix()]
        assert scores.shape == (2, 24, 2) and scores[..., 0].argmax() == top // 8 * 24 + left // 8
        assert one.heat[top : top + 8, left : left + 8].max() == 1


def boxes(strips, path, header="path,left,top,right,bottom", scale=(1, 1), move=0, name=str):
    rows = (
        [name(image), *(np.array([[x + move, y], [x + move + 8, y + 8]]) / scale).ravel()]
        for image, (x, y) in strips[1].items()
    )
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


def test_heat_maps_are_scored_against_boxes_or_masks(model, strips, tmp_path, capsys):
    for name, (left, top) in strips[1].items():
        mask = np.zeros((HEIGHT, WIDTH), np.uint8)
        mask[top : top + 8, left : left + 8] = 1
        (file := tmp_path / "masks" / name.replace(".png", "_mask.png")).parent.mkdir(
            parents=True, exist_ok=True
        )
        forms = mask, np.uint16(mask), np.uint8(mask[..., None] * [0, 0, 0, 255])
        Image.fromarray(forms[left // 8 % 3]).save(file)
    places = [
        boxes(strips, tmp_path / "shares.csv", scale=(WIDTH, HEIGHT)),
        boxes(
            strips, tmp_path / "pixels.csv", "filename,xmin,ymin,xmax,ymax", name=os.path.basename
        ),
        boxes(strips, tmp_path / "moved.csv", name=lambda name: f"C:/old/{name}"),
        tmp_path / "masks",
    ]
    first, *others = (model.evaluate(regions=place)["regions"] for place in places)
    assert first["peak_inside"]["percent"] >= 95 and first["peak_inside"]["images"] == 20
    assert first["area"] == pytest.approx(100 / 48) and first["heat_inside"] > 3 * first["area"]
    assert all(other == first for other in others)
    for file in (tmp_path / "masks").rglob("*.png"):
        Image.new("L", (WIDTH, HEIGHT), 255).save(file)
    with pytest.raises(pib_jax.UserError, match="cover nearly everything"):
        model.evaluate(regions=tmp_path / "masks")
    for file in (tmp_path / "masks").rglob("*.png"):
        file.write_text("no image")
    with pytest.raises(pib_jax.UserError, match="cannot be read"):
        model.evaluate(regions=tmp_path / "masks")
    beside = boxes(strips, tmp_path / "beside.csv", move=16)
    assert main(["evaluate", str(model.workdir), f"--regions={beside}"]) == 0
    assert "peaks inside it for 0.0%" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,x,y,w,h\ntest1.png,1,2,3,4", "path,left,top,right,bottom"),
        ("path,left,top,right,bottom\ntest1.png,9,2,3,4", "line 2: the box ends before"),
        ("path,left,top,right,bottom\ntest1.png,a,2,3,4", "line 2: the coordinate 'a'"),
        ("path,left,top,right,bottom\nother.png,1,2,3,4", "marks none of the test images"),
    ],
)
def test_bad_boxes_are_refused(model, tmp_path, refused, text, message):
    (tmp_path / "boxes.csv").write_text(text)
    assert message in refused("evaluate", model.workdir, f"--regions={tmp_path / 'boxes.csv'}")


def test_it_is_cross_validated_resumed_and_inherited(settings, tmp_path):
    given = settings | {"data.cross_validate": 3, "train.probe_only": True}
    run = tmp_path / "run"
    assert main(toys.flags(given, run)) == 0
    first = toys.result(run)
    (run / "result.json").unlink()
    assert main(toys.flags(given, run)) == 0
    assert first["val_score"] == toys.result(run)["val_score"] >= 95 and first["patch_head"]
    assert pib_jax.load(run).refit(tmp_path / "refit").result["val_score"] >= 95
    later = {
        key: settings[key] for key in ("recipe", "data.augment", "train.precision", "train.epochs")
    }
    tuned = pib_jax.fit(
        settings["data.source"],
        workdir=tmp_path / "later",
        init_from=run,
        cross_validate=3,
        **later,
    )
    assert tuned.result["image_size"] == "16x192" and tuned.result["test_accuracy"] >= 95


def test_a_patch_head_also_trains_with_prompts_on_tiles(settings, tmp_path):
    changes = {"model.patch_head": True, "data.image_size": "16x192", "train.patch_probe": 0}
    changes |= {
        "train.probe": False,
        "train.select": "last",
        "data.augment": "none",
        "train.learning_rate": 0.003,
        "model.prompt_dropout": 0.1,
        "train.devices": 2,
    }
    assert main(toys.flags(settings | changes, tmp_path / "run")) == 0
    model = pib_jax.load(tmp_path / "run")
    assert model.result["model"]["candidate"] == "tuned" and model.result["test_accuracy"] >= 90
    model.diagnose(tmp_path / "layers", robustness_images=0)
    text = next((tmp_path / "layers/figures").glob("*focus*.csv")).read_text()
    assert text.splitlines()[-1].split(",")[-3:-1] == ["1", "23"]


def test_too_many_patches_are_refused_at_once(settings, tmp_path, refused, monkeypatch):
    monkeypatch.setattr("pib_jax.pipeline.prepare.MOST_PATCH_VALUES", 10_000)
    assert "at most 12 images of 16x192 px" in refused(*toys.flags(settings, tmp_path))


def test_a_square_for_long_images_draws_a_warning(settings, tmp_path, capsys):
    assert (
        main(toys.flags(settings | {"train.probe_only": True, "train.patch_probe": 0}, tmp_path))
        == 0
    )
    assert "loses most of images such as these, of 16x192 px" in capsys.readouterr().err


@pytest.mark.heavy
def test_the_page_lights_up_the_flaw(model, strips, tmp_path, require):
    folder, (name, (left, top)) = model.export(tmp_path, "onnx"), [*strips[1].items()][-1]
    (folder / "node_modules").symlink_to(
        require(os.environ.get("PIB_WEB_RUNTIME", "onnxruntime-web"))
    )
    with viewers.served(folder) as page:
        page.locator("input").set_input_files(strips[0] / name)
        assert page.locator("article h2").inner_text() == "flawed"
        pixels = np.reshape(page.evaluate(viewers.SEEN), (2, 8, 24, 8, 4)).mean(axis=(1, 3))
    assert (pixels[..., 0] - pixels[..., 2]).argmax() == top // 8 * 24 + left // 8


@pytest.mark.heavy
def test_the_planner_notices_real_cracks(shared_archive, tmp_path):
    data = shared_archive("cracks")
    model = pib_jax.fit(
        data,
        workdir=tmp_path / "run",
        backbone="dinov2_s14",
        minutes=3,
        use_clock=False,
        probe_only=True,
    )
    height, width = model.preprocess(next(data.glob("test/crack/*"))).shape[1:3]
    assert model.result["patch_head"] and height > 2 * width
    assert model.result["headline"]["value"] > 93
