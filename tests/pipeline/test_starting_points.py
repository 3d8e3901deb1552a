"""Weights from elsewhere: the authors' checkpoints, and `train.init_from`."""

import json
import re
import shutil

import jax
import numpy as np
import pytest
import toys
from safetensors.numpy import load_file

import pib_jax
from pib_jax.config.files import read_config
from pib_jax.main import main
from pib_jax.pipeline.request import run_config
from pib_jax.store.run_folder import RunFolder

SHARED = toys.ROOT.parent / "shared"


class Explodes:
    def __reduce__(self):
        return exec, ("raise SystemExit('The pickle ran.')",)


def save(path, tensors, model, data=(), **more):
    """As the authors' `run_training` does."""
    import torch

    data = {
        "image_size": 16,
        "resize_mode": "square",
        "mean": [0.5] * 3,
        "std": [0.5] * 3,
        **dict(data),
    }
    config = {"model": model, "data": data, "training": {"seed": 3, "epochs": 100}, "loss": {}}
    tensors = {name: torch.tensor(value) for name, value in tensors.items()}
    saved = {"format_version": 1, "epoch": 99, "config": config, "model": tensors, "objective": {}}
    torch.save(saved | {"optimizer": {"state": {}}, "rng": Explodes()} | more, path)
    return path


@pytest.mark.heavy
@pytest.mark.parametrize("inside", [False, True], ids=["backbone apart", "backbone inside"])
def test_the_golden_peft_case_imports_and_gives_its_logits(tmp_path, require, inside):
    import torch

    folder = require(SHARED / "golden" / "vit_tiny")
    case, tensors = load_file(folder / "case_peft.safetensors"), {}
    for name, value in case.items():
        if re.match(r"(prompts|head|lora|adapter|ssf)\.", name):
            name = re.sub(r"(?<=\.)\d+", lambda number: str(int(number[0]) + 1), name)
            name = re.sub(r"^(lora|ssf)\.(\d+)\.", r"\1.\2_", name).replace("adapter.", "adapters.")
            tensors[name] = value
    model = json.loads((folder / "case_peft.json").read_text())["model"]
    if inside:
        tensors |= {f"backbone.{n}": v for n, v in load_file(folder / "model.safetensors").items()}
        arguments = json.loads((folder / "config.json").read_text())["model_args"]
        model |= {"backbone": "vit_tiny_patch16_224", "backbone_kwargs": arguments}
    gates = {"routing_logits": torch.tensor(case["routing_logits"])}
    file = save(tmp_path / "last.pt", tensors, model, {"image_size": 32}, objective=gates)
    flags = [] if inside else [f"--backbone={folder}"]
    assert main(["import", str(file), f"--output={tmp_path / 'run'}", *flags]) == 0
    model = pib_jax.load(tmp_path / "run")
    logits = jax.jit(model.apply)(model.variables, (case["images"] + 1) * 127.5).logits
    assert np.abs(logits - case["logits"]).max() < 2e-5 * np.abs(case["logits"]).max()
    assert (model.result["method"], model.result["seed"]) == ("pib_routed", 3)


def as_the_authors(run):
    variables = pib_jax.load(run).variables
    prompts = {f"prompts.{n + 1}": variables["prompts"][f"block{n}"]["tokens"] for n in (0, 1)}
    return prompts | {
        "head.weight": variables["head"]["kernel"].T,
        "head.bias": variables["head"]["bias"],
    }


@pytest.mark.heavy
def test_an_imported_run_serves_every_command(
    finished_run, toy_settings, tmp_path, capsys, refused
):
    file = save(tmp_path / "last.pt", as_the_authors(finished_run), {"prompt_length": 3})
    run, data = str(tmp_path / "run"), toy_settings["data.source"]
    command = [
        "import",
        str(file),
        f"--output={run}",
        f"--backbone={toy_settings['model.backbone']}",
    ]
    assert main(command) == 0 and "--data=PATH" in capsys.readouterr().out
    assert "is not empty" in refused(*command)
    assert "Give --data=PATH" in refused("evaluate", run)
    assert main(["evaluate", run, f"--data={data}", "--json"]) == 0
    shown = capsys.readouterr()
    assert json.loads(shown.out)["accuracy"] == toys.result(finished_run)["test_accuracy"]
    assert "Class 0 is taken to be '=red'" in shown.err
    two = toys.write_folders(tmp_path / "two", {"a": 2, "b": 2})
    assert "has 2 named classes" in refused("evaluate", run, f"--data={two}")
    assert main(["export", run, f"--output={tmp_path / 'model'}", "--formats=onnx"]) == 0
    flags = [f"--output={tmp_path / 'out'}", "--robustness_images=0", "--devices=1", "--images=16"]
    assert main(["diagnose", run, f"--data={data}", *flags]) == 0
    assert main(toys.flags(toy_settings | {"train.init_from": run}, tmp_path / "more")) == 0
    assert "knows 3 of these 3 classes" in capsys.readouterr().err
    three = toys.write_folders(tmp_path / "three", dict.fromkeys("abc", 2))
    assert "no train split" in refused("diagnose", run, f"--data={three}", *flags)
    assert "different data" in refused("diagnose", run, finished_run, *flags)
    assert "imported recipe" in repr(pib_jax.load(run))


@pytest.mark.heavy
def test_named_folders_take_the_authors_numbers_and_a_manifest_names_its_task(
    finished_run, toy_settings, tmp_path
):
    data = {"manifest": "data/vtab_manifests/svhn_png_1000.csv", "augment": "rrc"}
    file = save(tmp_path / "last.pt", as_the_authors(finished_run), {"prompt_length": 3}, data)
    backbone = f"--backbone={toy_settings['model.backbone']}"
    assert main(["import", str(file), f"--output={tmp_path / 'run'}", backbone]) == 0
    model = pib_jax.load(tmp_path / "run")
    assert model.result["data"]["name"] == "vtab/svhn"
    for number, name in enumerate(("a1", "a10", "a2")):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for image in range(number, 203, 3):
            shutil.copy(f"{toy_settings['data.source']}/images/test_{image}.png", folder)
    assert (
        model.evaluate(tmp_path / "photos")["accuracy"]
        == toys.result(finished_run)["test_accuracy"]
    )


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("tensors", "model", "more", "message"),
    [
        ({"extra": np.ones(1)}, {}, {}, "the tensor extra"),
        ({"head.bias": np.float32([0, 0, np.nan])}, {}, {}, "not finite"),
        ({}, {"prompt_length": 4}, {}, "does not fit its config: for prompts-block0-tokens"),
        ({}, {"head": "mlp"}, {}, "MLP head"),
        ({}, {"lora": "yes"}, {}, "config or a head that cannot be read"),
        ({}, {}, {"data": {"resize_mode": "shorter"}}, "shorter side of 256"),
        ({}, {}, {"format_version": 2}, "the format 2"),
        ({}, {}, {"config": None}, "not a last.pt"),
    ],
)
def test_a_checkpoint_that_would_be_misread(
    finished_run, vit, tmp_path, refused, tensors, model, more, message
):
    file = save(
        tmp_path / "a.pt",
        as_the_authors(finished_run) | tensors,
        {"prompt_length": 3} | model,
        **more,
    )
    assert message in refused("import", file, f"--output={tmp_path / 'run'}", f"--backbone={vit}")
    assert not any(tmp_path.glob("run/*"))


def test_a_file_that_is_no_checkpoint(tmp_path, refused):
    (tmp_path / "a.pt").write_text("Hello")
    for name in ("a.pt", "missing.pt"):
        assert "Cannot read" in refused("import", tmp_path / name, f"--output={tmp_path / 'run'}")


def test_a_run_starts_from_another_with_classes_matched_by_name(finished_run, own_data, tmp_path):
    (own_data / "classes.txt").write_text("blue\nnew\n=red")
    still = {"recipe": "paper", "learning_rate": 0, "epochs": 1, "batch_size": 16, "devices": 1}
    model = pib_jax.fit(
        own_data, workdir=tmp_path / "run", init_from=finished_run, model={"peft": "lora"}, **still
    )
    old, new = pib_jax.load(finished_run).variables, model.variables
    toys.assert_trees_close(new["prompts"], old["prompts"])
    kernel = old["head"]["kernel"]
    np.testing.assert_array_equal(
        new["head"]["kernel"].T, [kernel[:, 2], kernel.mean(axis=1), kernel[:, 0]]
    )
    assert "peft" in new and "the model that it started from" in repr(model)
    assert not model.result["overlaps"]  # Its validation images only validate again.
    assert "This model has not learnt the new classes: new." in repr(model)


def test_a_start_that_does_not_fit_is_refused(finished_run, toy_settings, tmp_path, refused):
    def message(**changes):
        settings = toy_settings | {"train.init_from": finished_run} | changes
        return refused(*toys.flags(settings, tmp_path / "run"))

    other = toys.write_checkpoint(tmp_path / "other", toys.vit_weights(seed=1))
    assert "another backbone" in message(**{"model.backbone": other})
    assert "the shape (5, 16)" in message(**{"model.prompt_length": 5})
    assert "no place for it" in message(method="lora")
    assert "is not a run" in message(**{"train.init_from": tmp_path})
    assert not (tmp_path / "run").exists()


def test_the_command_takes_the_old_runs_method_unless_a_flag_names_one(finished_run, tmp_path):
    old = shutil.copytree(finished_run, tmp_path / "old")
    folder, lora = (
        RunFolder(old),
        {"method": "lora", "model.peft": ("lora",), "model.prompts": "none"},
    )
    folder.record(folder.settings() | lora, folder.inputs())

    def model(*flags):
        config = run_config(
            read_config("folder:demo/digits", [f"--config.train.init_from={old}", *flags])
        )
        return config.method, config.model.peft, config.model.prompts, config.data.image_size

    assert model() == ("lora", ("lora",), "none", 16)
    assert model("--config.method=pib_routed") == ("pib_routed", ("lora",), "deep", 16)
