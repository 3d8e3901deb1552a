"""A stored score or cache entry is never passed off as that of something else."""

import json
import shutil

import pytest
import toys
from PIL import Image

import pib_jax
from pib_jax.main import main


@pytest.fixture
def on_photos(toy_settings, tmp_path):
    """Class folders, and the settings of a quick run on them."""
    photos = toys.write_folders(tmp_path / "photos", dict.fromkeys(["ant", "bee", "cat"], 10))
    return photos, toy_settings | {"data.source": photos, "method": "linear", "train.epochs": 1}


def through(entry, settings, workdir):
    """Runs the command, `fit` or a suite, and raises if it refuses."""
    if entry == "fit":
        rest = {key: value for key, value in settings.items() if key != "data.source"}
        return pib_jax.fit(settings["data.source"], workdir=workdir, **rest)
    one = {"suite.seeds": 0, "suite.learning_rates": 0.03} if entry == "suite" else {}
    return main([entry, *toys.flags(settings | one, workdir)])


@pytest.mark.parametrize("entry", ["train", "fit", "suite"])
def test_changed_data_is_named_alike_by_all(on_photos, tmp_path, capsys, caplog, entry):
    (photos, settings), run = on_photos, tmp_path / "run"

    def again(refusal=True):
        capsys.readouterr(), caplog.clear()
        try:
            status = through(entry, settings, run)
        except pib_jax.UserError as error:
            assert refusal
            return str(error)
        assert (status == 2) == refusal
        return capsys.readouterr().err + caplog.text

    again(refusal=False)
    toys.write_folders(photos, {"dog": 10})
    assert "gained the class 'dog'" in (message := again()) and "new --workdir" in message
    shutil.rmtree(photos / "dog")
    (photos / "ant").rename(tmp_path / "ant")
    assert "lost the class 'ant'" in again()
    (tmp_path / "ant").rename(photos / "ant")
    Image.new("RGB", (16, 16)).save(photos / "bee" / "new.png")
    assert "gained 1 image" in again()
    (photos / "bee" / "new.png").replace(photos / "bee" / "0.png")
    assert "have been replaced" in again()


def test_a_shorter_list_is_told_by_its_count(toy_settings, own_data, tmp_path, refused):
    command = toys.flags(toy_settings | {"data.source": own_data}, tmp_path / "run")
    assert main(command) == 0
    lines = (own_data / "test.txt").read_text().splitlines(keepends=True)
    (own_data / "test.txt").write_text("".join(lines[:200]))
    assert "test split has 200 images, and had 203" in refused(*command)


def test_a_finished_run_whose_data_is_gone_says_so(on_photos, tmp_path, capsys):
    photos, settings = on_photos
    assert through("train", settings, tmp_path / "run") == 0
    shutil.rmtree(photos)
    assert through("train", settings, tmp_path / "run") == 0
    assert "was not checked" in capsys.readouterr().err


def test_an_image_that_is_replaced_during_training(toy_settings, own_data, tmp_path, refused):
    image, run = own_data / "images" / "test_0.png", tmp_path / "run"
    original, waiting = image.read_bytes(), [True]

    def replace_once(layer):  # It runs when the first step is traced.
        if waiting and waiting.pop():
            Image.new("RGB", (16, 16)).save(image)
        return layer.pooled.var(axis=1)

    pib_jax.extend.add_regulariser("replace_once", replace_once)
    command = toys.flags(
        toy_settings | {"data.source": own_data, "loss.terms": "replace_once"}, run
    )
    assert "test_0.png" in refused(*command) and not (run / "result.json").exists()
    image.write_bytes(original)
    assert main(command) == 0 and toys.result(run)["resumed_from_step"] == 9


@pytest.mark.heavy
def test_a_damaged_copy_of_a_backbone_is_converted_again(toy_settings, tmp_path):
    env = {"PIB_CACHE_DIR": str(tmp_path / "cache")}
    assert main(toys.flags(toy_settings, tmp_path / "run")) == 0
    evaluate = ["evaluate", tmp_path / "run", "--json"]
    before, _ = toys.finish(toys.launch(evaluate, env=env))
    (copy,) = tmp_path.glob("cache/backbones/*.safetensors")
    data = copy.read_bytes()
    copy.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    after, errors = toys.finish(toys.launch(evaluate, env=env))
    assert json.loads(after) == json.loads(before) and "converted again" in errors
    assert len(copy.read_bytes().rstrip(b"\0")) > len(data) - 16


@pytest.mark.heavy
def test_a_cut_entry_of_the_compilation_cache_heals(finished_run, tmp_path):
    def evaluate():
        env = {"PIB_CACHE_DIR": str(tmp_path)}
        return toys.finish(toys.launch(["evaluate", finished_run], env=env))

    before = evaluate()
    entry = max(tmp_path.glob("compiled/*-cache"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:100])
    assert evaluate()[0] == before[0] and entry.stat().st_size > 100


def test_a_run_keeps_its_extension_and_notices_an_edit(toy_settings, tmp_path, capsys):
    text = "from pib_jax import extend\nextend.add_method('mine', {'model.prompt_length': 3})\n"
    (file := tmp_path / "mine.py").write_text(text)
    run, extension = tmp_path / "run", f"--extension={file}"
    command = [*toys.flags(toy_settings | {"method": "mine"}, run), extension]
    assert main(command) == 0 and "differs" not in capsys.readouterr().err
    file.write_text(text + "LIMIT = 2\n")
    (copy,) = run.glob("extensions/*/mine.py")
    for arguments in (command, ["evaluate", str(run), extension]):
        assert main(arguments) == 0
        assert f"{file} differs" in (said := capsys.readouterr().err) and str(copy) in said
    assert copy.read_text() == text
