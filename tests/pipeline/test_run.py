"""Whole runs through the command line, in this process."""

import csv
import json
import shutil

import jax
import numpy as np
import pytest
import toys
from PIL import Image
from toys import flags, history, result

from pib_jax.engine.machine import explain_out_of_memory
from pib_jax.errors import DivergedError, RunError
from pib_jax.main import main
from pib_jax.pipeline.restore import restore
from pib_jax.store.run_folder import RunFolder
from pib_jax.train import metrics


def train(settings, workdir):
    assert main(flags(settings, workdir)) == 0
    return workdir


def contents(folder):
    return {
        path: path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def plain_logits(run, paths):
    """What the run's selected weights give in the textbook ViT."""
    trainable = restore(run).trainable
    images = np.float32(np.stack([np.array(Image.open(path)) for path in paths]) / 127.5 - 1)
    prompts = {int(name[5:]): slot["tokens"] for name, slot in trainable["prompts"].items()}
    final, _ = jax.jit(toys.plain_vit)(toys.vit_weights(), images, prompts)
    return np.array(final[:, 0]) @ trainable["head"]["kernel"] + trainable["head"]["bias"]


def test_the_files_of_a_run(finished_run, toy_settings):
    record, rows = result(finished_run), history(finished_run)
    assert record["format_version"] == 5 and record["classes"] == list(toys.CLASSES)
    assert (record["test_images"], record["devices"], record["resumed_from_step"]) == (203, 1, 0)
    assert record["trainable_parameters"] == 2 * 3 * 16 + 17 * 3 + 2
    assert record["versions"]["jax"] == jax.__version__ and record["recipe"] == "paper"
    assert record["val_accuracy"] == max(row["val_accuracy"] for row in rows)
    assert [row["epoch"] for row in rows] == [1, 2, 3] and rows[2]["task_loss"] < rows[0][
        "task_loss"
    ]
    assert all(len(rows[0][name]) == 2 for name in ("compression", "sufficiency", "gate"))
    assert json.loads((finished_run / "config.json").read_text())["train"]["epochs"] == 3
    (events,) = (finished_run / "tensorboard").iterdir()
    assert b"gate/block02" in events.read_bytes()
    paths = [f"{toy_settings['data.source']}/images/test_{number}.png" for number in range(203)]
    right = plain_logits(finished_run, paths).argmax(axis=1) == np.arange(203) % 3
    assert record["test_accuracy"] == pytest.approx(100 * right.mean()) and right.mean() > 0.5


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_one_and_four_devices_give_the_same_run(toy_settings, tmp_path, noise):
    settings = toy_settings | {"model.drop_path": noise, "model.prompt_dropout": noise}
    one, four = (train(settings | {"train.devices": n}, tmp_path / str(n)) for n in (1, 4))
    toys.assert_trees_close(history(four), history(one), rtol=1e-3, atol=1e-6)
    assert (result(four)["devices"], result(four)["test_images"]) == (4, 203)
    if not noise:  # Saved on four devices, and opened by a new process that has one.
        output, _ = toys.finish(toys.launch(["evaluate", four, "--json"], devices=1))
        score = json.loads(output)
        assert (score["accuracy"], score["images"]) == (result(four)["test_accuracy"], 203)


def test_a_finished_run_is_reported_and_left_alone(finished_run, toy_settings, capsys):
    before = contents(finished_run)
    assert main([*flags(toy_settings, finished_run), "--config.data.workers=1"]) == 0
    shown = capsys.readouterr()
    assert "finished" in shown.err and f"{result(finished_run)['test_accuracy']:.2f}%" in shown.out
    assert contents(finished_run) == before


def test_another_config_is_refused_by_its_keys(finished_run, toy_settings, refused):
    before = contents(finished_run)
    message = refused(*flags(toy_settings | {"seed": 1, "train.epochs": 4}, finished_run))
    assert "seed (0 there, 1 now)" in message and "train.epochs (3 there, 4 now)" in message
    assert contents(finished_run) == before


def test_a_folder_with_someone_elses_files_is_refused(toy_settings, tmp_path, refused):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    assert "did not write it" in refused(*flags(toy_settings, tmp_path))
    (tmp_path / "config.json").rename(tmp_path / "result.json")
    assert "belongs to no pib_jax run" in refused(*flags(toy_settings, tmp_path))
    assert "is a file" in refused(*flags(toy_settings, tmp_path / "result.json"))


def test_a_locked_folder_is_refused(toy_settings, tmp_path, refused):
    (holder := RunFolder(tmp_path)).lock()
    assert ".lock" in refused(*flags(toy_settings, tmp_path))
    holder.unlock()
    assert not contents(tmp_path)


def test_a_relative_run_moves_with_its_data(toy_settings, own_data, tmp_path, monkeypatch, refused):
    monkeypatch.chdir(tmp_path)
    train(toy_settings | {"data.source": "data"}, "run")
    expected = result(tmp_path / "run")["test_accuracy"]
    moved = (tmp_path / "run").rename(tmp_path / "run 2")
    (moved / "result.json").unlink()
    assert "has not finished" in refused("evaluate", moved)
    elsewhere = own_data.rename(tmp_path / "elsewhere")
    train(toy_settings | {"data.source": elsewhere}, "run 2")
    assert (result(moved)["test_accuracy"], result(moved)["resumed_from_step"]) == (expected, 9)
    assert len(history(moved)) == 3 and main(["evaluate", "run 2"]) == 0
    Image.new("RGB", (16, 16)).save(elsewhere / "images" / "train800_0.png")
    assert "have been replaced" in refused("evaluate", moved)
    (moved / "result.json").unlink()
    assert "the data itself" in refused(*flags(toy_settings | {"data.source": elsewhere}, moved))


def test_another_backbone_of_the_same_shape_is_refused(finished_run, tmp_path, refused):
    other = toys.write_checkpoint(tmp_path / "other", toys.vit_weights(seed=1))
    assert "fingerprint" in refused("evaluate", finished_run, f"--backbone={other}")
    same = toys.write_checkpoint(tmp_path / "same", toys.vit_weights())
    assert main(["evaluate", str(finished_run), f"--backbone={same}", "--split=val"]) == 0


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("result.json", '"format_version": 5', '"format_version": 99', "Upgrade pib_jax"),
        ("checkpoints/9/progress/metadata", '"history"', "", "damaged"),
    ],
)
def test_a_run_that_does_not_add_up_is_refused(
    finished_run, tmp_path, refused, file, old, new, message
):
    path = shutil.copytree(finished_run, tmp_path / "run") / file
    path.write_text(path.read_text().replace(old, new))
    assert message in refused("evaluate", tmp_path / "run")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model.prompt_length", 2, "shape (3, 16)"),
        ("loss.routing", False, "gates"),
        ("model.peft", ("bias",), "it has nothing"),
    ],
)
def test_weights_that_do_not_fit_the_settings_are_refused(own_run, refused, key, value, message):
    (folder := RunFolder(own_run)).record(folder.settings() | {key: value}, folder.inputs())
    assert message in refused("evaluate", own_run)


def test_test_labels_choose_nothing(finished_run, toy_settings, own_data, tmp_path):
    lines = [line.split() for line in (own_data / "test.txt").read_text().splitlines()]
    (own_data / "test.txt").write_text("".join(f"{p} {(int(n) + 1) % 3}\n" for p, n in lines))
    shuffled = train(toy_settings | {"data.source": own_data}, tmp_path / "run")
    assert history(shuffled) == history(finished_run)
    assert result(shuffled)["selected_epoch"] == result(finished_run)["selected_epoch"]
    assert result(shuffled)["test_accuracy"] < result(finished_run)["test_accuracy"]


@pytest.mark.parametrize("select", ["best", "last"])
def test_the_kept_weights_are_the_selected_epochs(toy_settings, own_data, tmp_path, capsys, select):
    # With wrong validation labels, training makes validation worse and an early epoch is best.
    lines = [line.split() for line in (own_data / "val200.txt").read_text().splitlines()]
    (own_data / "val200.txt").write_text("".join(f"{p} {(int(n) + 1) % 3}\n" for p, n in lines))
    run = train(toy_settings | {"data.source": own_data, "train.select": select}, tmp_path / "run")
    epoch = result(run)["selected_epoch"]
    assert (epoch == 3) == (select == "last")
    capsys.readouterr()
    assert main(["evaluate", str(run), "--split=val", "--json"]) == 0
    loss = json.loads(capsys.readouterr().out)["loss"]
    assert loss == pytest.approx(history(run)[epoch - 1]["val_loss"], rel=1e-5)


def test_training_on_the_validation_images_keeps_the_last_epoch(toy_settings, tmp_path, refused):
    settings = toy_settings | {"data.train_split": "trainval", "train.test": False}
    assert "train.select=last" in refused(*flags(settings | {"train.select": "best"}, tmp_path))
    record = result(train(settings, tmp_path))
    assert (record["selected_epoch"], record["val_accuracy"], record["test_accuracy"]) == (
        3,
        None,
        None,
    )


def test_class_folders_keep_their_split_and_score_as_other_data(toy_settings, tmp_path, capsys):
    for number in range(60):
        (folder := tmp_path / "photos" / toys.CLASSES[number % 3]).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(f"{toy_settings['data.source']}/images/test_{number}.png", folder)
    settings = {"data.source": tmp_path / "photos", "method": "linear", "data.augment": "none"}
    run = train(toy_settings | settings, tmp_path / "run")
    assert (run / "images.parquet").is_file() and result(run)["trainable_parameters"] == 17 * 3
    capsys.readouterr()
    moved = (tmp_path / "photos").rename(tmp_path / "moved")
    for images in (result(run)["test_images"], 59):  # Without one image, it is other data.
        assert main(["evaluate", str(run), "--json", f"--data={moved}"]) == 0
        shown = capsys.readouterr()
        assert json.loads(shown.out)["images"] == images
        assert ("are not new to the model" in shown.err) == (images == 59)
        next(moved.glob("blue/*")).unlink()


def test_pixel_statistics_stay_those_of_training(toy_settings, tmp_path, capsys):
    run = train(toy_settings | {"model.pixel_mean": 0.4, "method": "linear"}, tmp_path / "run")
    assert "not the checkpoint's ((0.5, 0.5, 0.5)" in capsys.readouterr().err
    other = toys.write_checkpoint(tmp_path / "copy", toys.vit_weights())
    (other / "config.json").write_text((other / "config.json").read_text().replace("0.5", "0.2"))
    model = restore(run, {"model.backbone": other}).engine.model
    assert (model.pixel_mean, model.pixel_std) == ((0.4,) * 3, (0.5,) * 3)


def test_a_class_without_training_images_keeps_its_place(toy_settings, own_data, tmp_path):
    lines = (own_data / "train800.txt").read_text().splitlines(keepends=True)
    (own_data / "train800.txt").write_text("".join(x for x in lines if not x.endswith(" 1\n")))
    settings = {"data.source": own_data, "model.head_init": "probe", "train.select": "last"}
    run = train(toy_settings | settings, tmp_path / "run")
    assert result(run)["classes"] == list(toys.CLASSES) and result(run)["test_accuracy"] > 50


@pytest.mark.heavy
def test_swin_trains_with_every_part_at_once(toy_settings, swin, tmp_path):
    settings = {
        "model.backbone": swin,
        "model.peft": "lora,adapter,ssf,bias",
        "model.prompt_init": "patches",
    }
    run = train(toy_settings | settings | {"train.learning_rate": 0.01}, tmp_path)
    rows = history(run)
    assert len(rows[0]["compression"]) == 3 and rows[-1]["task_loss"] < rows[0]["task_loss"]
    assert set(result(run)["parameters_by_partition"]) == {"prompts", "peft", "head", "gates"}


def test_a_diverging_run_stops_and_keeps_its_last_good_checkpoint(toy_settings, tmp_path, capsys):
    # Each step multiplies the weights by about -1000, so they overflow in the third epoch.
    settings = {"train.learning_rate": 1.0, "train.weight_decay": 1000, "train.epochs": 10}
    assert main(flags(toy_settings | settings, tmp_path)) == 1
    message = capsys.readouterr().err
    assert "diverged at step" in message and "stopped being finite" in message
    (saved,) = (tmp_path / "checkpoints").iterdir()
    assert 0 < int(message.split("at step ")[1].split(":")[0]) - int(saved.name) <= 3
    assert int(saved.name) == history(tmp_path)[-1]["step"]
    assert not (tmp_path / "result.json").exists() and history(tmp_path)


def test_divergence_names_the_first_term_to_go():
    values = {"train_loss": np.nan, "task_loss": 1.0, "compression": [1.0, np.inf]}
    report = metrics.StepMeans.from_model_output(**{k: np.array(v) for k, v in values.items()})
    with pytest.raises(DivergedError, match="step 7: compression in prompted layer 2"):
        metrics.checked_total(report, np.array([np.ones(5), report.sums, report.sums]), 6)


def test_running_out_of_memory_points_to_remat():
    with pytest.raises(RunError, match=r"train\.remat"), explain_out_of_memory():
        jax.jit(lambda x: jax.numpy.broadcast_to(x, (2**24, 2**24)))(1.0).block_until_ready()


def test_predict(finished_run, toy_settings, tmp_path, refused):
    paths = [tmp_path / "new" / f"{name}.png" for name in ("a", "b,c", "d", "e", "f")]
    paths[0].parent.mkdir()
    for number, path in enumerate(paths):
        shutil.copy(f"{toy_settings['data.source']}/images/train800_{number}.png", path)
    logits, output = plain_logits(finished_run, paths), tmp_path / "out" / "labels.csv"
    exif = Image.Exif()
    exif[0x0112] = 6  # Stored on its side, and shown upright.
    Image.open(paths[0]).rotate(90).save(paths[0], exif=exif)
    (tmp_path / "new" / ".DS_Store").write_bytes(b"litter")
    assert main(["predict", str(finished_run), str(tmp_path / "new"), f"--output={output}"]) == 0
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [row["path"] for row in rows] == list(map(str, paths))
    names = ["'=red", "green, dark", "blue"]
    assert [row["label"] for row in rows] == [names[index] for index in logits.argmax(axis=1)]
    confidence = jax.nn.softmax(logits / result(finished_run)["temperature"]).max(axis=1)
    np.testing.assert_allclose([float(row["confidence"]) for row in rows], confidence, atol=1e-4)

    paths[2].write_bytes(paths[2].read_bytes()[:200])
    message = refused("predict", finished_run, tmp_path / "new", f"--output={output}")
    assert "1 of 5" in message and "d.png" in message and len(output.read_text().splitlines()) == 5
    assert "did not write it" in refused("predict", finished_run, paths[0], f"--output={paths[1]}")
    assert "no images" in refused("predict", finished_run, tmp_path / "out")
    assert "nowhere" in refused("predict", finished_run, tmp_path / "nowhere")


@pytest.mark.heavy
def test_tensorflow_reads_the_tensorboard_log(finished_run):
    import tensorflow as tf

    (path,) = (finished_run / "tensorboard").iterdir()
    header, *events = tf.compat.v1.train.summary_iterator(str(path))
    assert header.file_version == "brain.Event:2"
    for event, row in zip(events, history(finished_run), strict=True):
        values = {value.tag: value.simple_value for value in event.summary.value}
        assert event.step == row["epoch"]
        assert values["train_loss"] == pytest.approx(row["train_loss"])
        assert values["compression/block02"] == pytest.approx(row["compression"][1])
