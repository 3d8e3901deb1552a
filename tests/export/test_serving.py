"""What goes with an export: int8, the model card and the browser page."""

import json
import os

import numpy as np
import onnx
import pytest
import toys
import viewers
from huggingface_hub import ModelCard
from PIL import Image

import pib_jax
from pib_jax.export import classify, int8
from pib_jax.main import main


def test_int8_is_checked_on_held_out_images(finished_run, toy_settings, tmp_path, capsys):
    folder, model = tmp_path / "model", pib_jax.load(finished_run)
    assert (
        main(["export", str(finished_run), f"--output={folder}", "--formats=onnx,onnx_int8"]) == 0
    )
    assert "On 216 held-out images, int8 changes" in capsys.readouterr().out
    (val, a), (test, b) = (toys.listed(toy_settings["data.source"], s) for s in ("val200", "test"))
    pixels, truth = model.preprocess(val + test), np.concatenate([a, b])
    exact, small = (classify.Classifier(folder, one).run(pixels) for one in (False, True))
    figures = json.loads((folder / "model.json").read_text())["int8"]
    assert figures["accuracy"] == pytest.approx(
        {
            "float": 100 * np.mean(exact["label"] == truth),
            "int8": 100 * np.mean(small["label"] == truth),
        }
    )
    assert 0 < np.abs(exact["probabilities"] - small["probabilities"]).max() < 0.2
    np.testing.assert_array_equal(
        classify.Classifier(folder, True)(pixels[:1]), small["probabilities"][:1]
    )
    graph = onnx.load(folder / "model.int8.onnx")
    assert [one.name for one in graph.graph.output] == list(exact)
    assert sum(node.op_type == "MatMulInteger" for node in graph.graph.node) == 6 * toys.DEPTH
    assert "classes" in {one.key for one in graph.metadata_props}

    model.export(folder, ["onnx_int8"], data=toy_settings["data.source"])
    assert not (folder / "model.onnx").exists() and classify.Classifier(folder).int8
    model.export(folder, ["onnx"])
    assert not (folder / "model.int8.onnx").exists()


def test_an_int8_model_that_loses_much_is_refused(own_run, tmp_path, monkeypatch, refused):
    def coarsely(exact, small):
        model = onnx.load(exact)
        for one in model.graph.initializer:
            if len(one.dims) == 2 and one.data_type == onnx.TensorProto.FLOAT:
                one.CopyFrom(
                    onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(one).round(), one.name)
                )
        onnx.save(model, small)

    (model := pib_jax.load(own_run)).threshold(0.7, all_but=toys.CLASSES[0])
    monkeypatch.setattr(int8, "write", coarsely)
    with pytest.raises(pib_jax.RunError, match=r"In int8, \d+ of 216 labels change"):
        model.export(tmp_path / "model", ["onnx", "onnx_int8"])
    assert not list((tmp_path / "model").iterdir())
    model.export(tmp_path / "model", ["onnx_int8"], int8_tolerance=100)
    assert "recall" in json.loads((tmp_path / "model" / "model.json").read_text())["int8"]
    command = ("export", own_run, f"--output={tmp_path / 'other'}")
    assert "only for checking" in refused(*command, f"--data={tmp_path}")
    assert "int8_tolerance" in refused(*command, "--formats=onnx_int8", "--int8_tolerance=-1")


def test_the_hubs_library_reads_the_card(finished_run, toy_settings, tmp_path):
    model = pib_jax.load(finished_run)
    card = ModelCard.load(model.export(tmp_path, ["onnx", "stablehlo"]) / "README.md")
    assert (card.data.license, card.data.pipeline_tag) == ("mit", "image-classification")
    (score,) = card.data.eval_results
    assert score.metric_value == pytest.approx(model.result["test_accuracy"] / 100, abs=1e-4)
    assert card.text.split("## Scores")[1].split("\n")[2].startswith("Accuracy ")
    assert toy_settings["data.source"] not in card.content and "npm install" in card.text
    plain = ModelCard.load(model.export(tmp_path, ["stablehlo"]) / "README.md")
    assert "foreign" in card.text and "foreign" not in plain.text


def test_files_of_the_users_own_are_kept(finished_run, tmp_path, refused):
    model, command = pib_jax.load(finished_run), ("export", finished_run, f"--output={tmp_path}")
    (tmp_path / "README.md").write_text("mine")
    model.export(tmp_path, ["onnx"])
    (tmp_path / "index.html").write_text("edited")
    (tmp_path / "model.int8.onnx").write_text("quantised by hand")
    model.export(tmp_path, ["onnx"])
    kept = [(tmp_path / n).read_text() for n in ("README.md", "index.html", "model.int8.onnx")]
    assert kept == ["mine", "edited", "quantised by hand"]
    assert "Image classifier" in (tmp_path / "README.new.md").read_text()
    assert "did not write it" in refused(*command, "--formats=onnx_int8")
    (tmp_path / "classify.py").write_text("# with my own camera")
    assert "classify.py was edited" in refused(*command)
    assert (tmp_path / "classify.py").read_text() == "# with my own camera"


DROP = """files => {
  const dataTransfer = new DataTransfer();
  for (const [name, data] of files) dataTransfer.items.add(new File([new Uint8Array(data)], name));
  document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("augment", "kind"), [("d4", "onnx"), ("crop", "onnx"), ("d4", "onnx_int8")]
)
def test_the_page_gives_predicts_labels(toy_settings, tmp_path, require, table, augment, kind):
    runtime = require(os.environ.get("PIB_WEB_RUNTIME", "onnxruntime-web"))
    assert main(toys.flags(toy_settings | {"data.augment": augment}, tmp_path / "run")) == 0
    model = pib_jax.load(tmp_path / "run")  # It has hardly learnt, so both guards would object.
    model.threshold(0.5, of=toys.CLASSES[0], confidence=0.5, force=True)
    paths, rng = toys.listed(toy_settings["data.source"], "test")[0][:20], np.random.default_rng(0)
    (exif := Image.Exif())[0x0112] = 6
    shapes = {
        "<b>wide.png": (37, 90),
        "tiny.png": (9, 7),
        "side.jpg": (50, 67),
        "tall.png": (99, 23),
    }
    for name, shape in shapes.items():
        image = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8))
        image.save(tmp_path / name, **{"exif": exif} if "jpg" in name else {})
        paths.append(tmp_path / name)
    Image.new("RGBA", (30, 30)).save(clear := tmp_path / "clear.png")
    rows, folder = (
        table("predict", tmp_path / "run", *paths, clear),
        model.export(tmp_path / "model", kind, int8_tolerance=10),
    )
    with viewers.served(folder) as page:
        page.get_by_text("npm install").wait_for()
        (folder / "node_modules").symlink_to(runtime)
        page.reload()
        page.locator("input").set_input_files(paths)
        page.evaluate(DROP, [["clear.png", list(clear.read_bytes())], ["notes.txt", [1, 2]]])
        page.get_by_text("cannot read that file").wait_for()
        cards = page.locator("article").all()[:0:-1]
        labels = [card.locator("h2").inner_text() for card in cards]
        marks = [str(bool(card.locator(".foreign").count())).lower() for card in cards]
        pixels = np.uint8(page.evaluate(viewers.SEEN)).reshape(-1, 16, 16, 4)[..., :3]
        assert "<b>wide.png" in page.inner_text("#results")
    np.testing.assert_array_equal(pixels, model.preprocess([*paths, clear]))
    if kind == "onnx":
        assert list(zip(labels, marks, strict=True)) == [
            (row["label"], row["foreign"]) for row in rows
        ]
    else:
        assert labels == [toys.CLASSES[n] for n in classify.Classifier(folder).run(pixels)["label"]]
