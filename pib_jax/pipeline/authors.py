"""Turns a checkpoint of the authors' PyTorch code (MM-26-PIB at 4709b0e) into a finished run."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from pib_jax.config.build import flatten
from pib_jax.config.presets import Settings
from pib_jax.data.benchmarks.tasks import VTAB
from pib_jax.engine.devices import Devices
from pib_jax.engine.model import Engine
from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec
from pib_jax.models.backbone import load_backbone
from pib_jax.models.weights import torch_file
from pib_jax.models.weights.families import IMAGENET
from pib_jax.pipeline import assemble
from pib_jax.pipeline.model import build_engine
from pib_jax.pipeline.prepare import describe_backbone
from pib_jax.pipeline.request import run_config
from pib_jax.pipeline.restore import NO_DATA
from pib_jax.pipeline.result import unscored_result
from pib_jax.storage import require_plain_path, scratch_folder, write_json, write_text
from pib_jax.store.checkpoints import Checkpoints, Progress, fitted
from pib_jax.store.result import DataRecord, Inputs, Result, RunInputs
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import TrainState, Tree
from pib_jax.targets.classification import Classification
from pib_jax.train.initial import blank_trainable

_ENTRIES = ("format_version", "epoch", "config", "model", "objective")
_FILES = ("backbone", "checkpoints", "metrics.jsonl", "inputs.json", "config.json", "result.json")
_USUAL_BACKBONE = "vit_base_patch16_224.orig_in21k"
_NAMES = {  # Theirs count blocks from 1.
    r"prompts\.(?P<block>\d+)": "prompts-block{block}-tokens",
    r"head\.weight": "head-kernel",
    r"head\.bias": "head-bias",
    r"lora\.(?P<block>\d+)_(?P<site>\w+)\.(?P<part>\w+)\.weight": (
        "peft-block{block}-{site}_lora-{part}"
    ),
    r"adapters\.(?P<block>\d+)\.(?P<part>\w+)\.weight": "peft-block{block}-mlp_adapter-{part}",
    r"adapters\.(?P<block>\d+)\.(?P<part>\w+)\.bias": "peft-block{block}-mlp_adapter-{part}_bias",
    r"ssf\.(?P<block>\d+)_(?P<site>\w+)\.(?P<part>\w+)": "peft-block{block}-{site}_ssf-{part}",
    r"ssf\.(?P<site>patch_embed|norm)\.(?P<part>\w+)": "peft-{site}_ssf-{part}",
}
_TRAINING_KEYS = {
    "seed": "seed",
    **{name: f"train.{name}" for name in ("epochs", "batch_size", "optimizer")},
    **{name: f"train.{name}" for name in ("learning_rate", "weight_decay")},
}


def import_checkpoint(path: Path, output: Path, given: Settings) -> Result:
    """`given` are config keys that overrule the checkpoint's, such as where its backbone lies."""
    require_plain_path(output)
    if output.exists() and (not output.is_dir() or any(output.glob("[!.]*"))):
        raise UserError(f"{output} is not empty. Choose another --output.")
    saved = _read(path)
    tensors, gates = saved["model"], (saved.get("objective") or {}).get("routing_logits")
    own_backbone = {
        n.removeprefix("backbone."): t for n, t in tensors.items() if n.startswith("backbone.")
    }
    try:
        settings = _settings(saved["config"], gates is not None) | given
        classes = len(tensors["head.bias"])
    except (KeyError, TypeError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise UserError(f"{path} has a config or a head that cannot be read ({error!r}).") from None
    carried = own_backbone and "model.backbone" not in given
    if not (carried or "model.backbone" in settings):
        raise UserError(f"{path} was trained on a backbone file of its own. Give it as --backbone.")
    weights = _renamed(path, {n: t for n, t in tensors.items() if not n.startswith("backbone.")})
    weights |= {} if gates is None else {"gates": np.asarray(gates, np.float32)}

    with scratch_folder(output, _FILES) as scratch:
        if carried:
            _write_backbone(scratch / "backbone", own_backbone, saved["config"]["model"])
            settings["model.backbone"] = str(scratch / "backbone")
        config = run_config(settings | {"auto": ()})
        backbone = load_backbone(config.model.backbone)
        engine = build_engine(config, backbone, classes, Devices.choose(1))
        start = assemble.build_start(config, assemble.build_step_spec(config, engine.model))
        trainable = fitted(weights, blank_trainable(engine.model, start), path)
        if carried:
            config.model.backbone = str((output / "backbone").absolute())
        result = _write_run(RunFolder(scratch), config, engine, trainable, path, saved.get("epoch"))
        for name in _FILES:
            if (scratch / name).exists():
                (scratch / name).replace(output / name)
    return result


def _read(path: Path) -> dict[str, Any]:
    try:
        saved = torch_file.read_entries(path, _ENTRIES)
    except Exception as error:  # A damaged pickle fails in many ways.
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', None) or error}."
        ) from None
    if not all(isinstance(saved.get(name), dict) for name in ("config", "model")):
        raise UserError(
            f"{path} is not a last.pt or best.pt of the authors' code: it lacks `config` or "
            "`model`. For the weights of a backbone, use --config.model.backbone."
        )
    if saved.get("format_version") != 1:
        raise UserError(f"{path} has the format {saved.get('format_version')!r}, and not 1.")
    return saved


def _settings(config: Mapping[str, Any], routed: bool) -> Settings:
    """Whatever decides the logits, and as a record the main settings of training."""
    model, data, training = (config.get(name) or {} for name in ("model", "data", "training"))
    if model.get("head", "linear") != "linear" or model.get("prompt_reparam"):
        raise UserError("pib_jax has neither the authors' MLP head nor their prompt_reparam.")
    settings: Settings = {
        "method": "pib_routed" if routed else "pib" if _regularised(config) else "vpt",
        "data.source": _task(str(data.get("manifest", ""))),
        "data.image_size": data.get("image_size", 224),
        "data.augment": _augmentation(data),
        "model.pixel_mean": data.get("mean", IMAGENET[0]),
        "model.pixel_std": data.get("std", IMAGENET[1]),
        "model.prompt_length": model.get("prompt_length", 20),
        "model.mean_token": model.get("features") == "cls_gap",
        "model.peft": tuple(name for name in ("ssf", "lora", "adapter") if model.get(name)),
        **{ours: training[theirs] for theirs, ours in _TRAINING_KEYS.items() if theirs in training},
    }
    if model.get("pretrained", True) and not model.get("backbone_checkpoint"):
        settings["model.backbone"] = f"timm/{model.get('backbone', _USUAL_BACKBONE)}"
    if model.get("prompt_layers", "all") != "all":
        settings["model.prompt_layers"] = model["prompt_layers"]
    if lora := model.get("lora"):
        rank = settings["peft.lora.rank"] = lora.get("rank", 8)
        settings["peft.lora.scale"] = lora.get("alpha", rank) / rank
        settings["peft.lora.sites"] = lora.get("targets", ["qkv"])
    if adapter := model.get("adapter"):
        settings["peft.adapter.width"] = adapter.get("dim", 32)
        settings["peft.adapter.scale"] = adapter.get("scale", 0.1)
    return settings


def _regularised(config: Mapping[str, Any]) -> bool:
    loss = config.get("loss") or {}
    weights = (loss.get(name, 1) for name in ("compression", "sufficiency", "path_weight"))
    return any(np.any([*w.values()] if isinstance(w, dict) else w) for w in weights)


def _task(manifest: str) -> str:
    """From a name such as `cifar_png_1000.csv`. Any other stands for data that is not here."""
    stem = Path(manifest).stem
    tasks = (task for task in VTAB if re.fullmatch(rf"{task}(_png)?(_\d+)?", stem))
    return next((f"vtab/{task}" for task in tasks), NO_DATA + stem)


def _augmentation(data: Mapping[str, Any]) -> str:
    """Their own, if pib_jax then evaluates on the same pixels as they do; or else one that does."""
    size, theirs = data.get("image_size", 224), data.get("augment")
    if data.get("resize_mode", "shorter") == "square":
        return theirs if theirs in ("flip", "d4") else "none"
    if (side := data.get("resize_size", 256)) != InputSpec(size).shorter_side:
        raise UserError(
            f"The checkpoint crops {size} px from a shorter side of {side}, and pib_jax from "
            f"{InputSpec(size).shorter_side}. Its scores here would not be its own."
        )
    return "rrc" if theirs == "rrc" else "crop"


def _renamed(path: Path, tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """By the names that a checkpoint here has, with the matrices as [in, out]."""
    weights = {}
    for name, tensor in tensors.items():
        found = [(m, ours) for theirs, ours in _NAMES.items() if (m := re.fullmatch(theirs, name))]
        if not found or not isinstance(tensor, np.ndarray):
            raise UserError(f"{path} has the tensor {name}, which pib_jax has no place for.")
        if not np.isfinite(tensor := tensor.astype(np.float32)).all():
            raise UserError(f"{path}: {name} holds values that are not finite.")
        parts = found[0][0].groupdict()
        ours = found[0][1].format(**parts | {"block": int(parts.get("block", 1)) - 1})
        weights[ours] = np.ascontiguousarray(tensor.T if name.endswith(".weight") else tensor)
    return weights


def _write_backbone(folder: Path, tensors: Tree, model: Mapping[str, Any]) -> None:
    """As a folder of timm's on the Hub."""
    name, arguments = model.get("backbone", _USUAL_BACKBONE), model.get("backbone_kwargs", {})
    write_json(
        folder / "config.json", {"architecture": name.split(".")[0], "model_args": arguments}
    )
    save_file(
        {n: np.ascontiguousarray(t) for n, t in tensors.items()}, folder / "model.safetensors"
    )


def _write_run(
    folder: RunFolder, config: Any, engine: Engine, trainable: Tree, path: Path, epoch: Any
) -> Result:
    """Nothing has been scored, and the checkpoint does not say what images it has seen."""
    data = DataRecord(
        name=config.data.source, variant="", official=False, fingerprint="", images={}
    )
    inputs = Inputs(
        target=Classification.name,
        classes=[str(number) for number in range(engine.model.classes)],
        data=data,
        backbone=describe_backbone(config, engine),
    )
    result = unscored_result(config, engine, inputs, "tuned", folder.checkpoints.name, trainable)
    result["selected_epoch"] = epoch + 1 if isinstance(epoch, int) else config.train.epochs
    result.update({"imported_from": path.name, "recipe": "imported", "epochs": config.train.epochs})
    with Checkpoints(folder.checkpoints) as checkpoints:
        checkpoints.save(TrainState(0, trainable, {"none": np.zeros(1)}), trainable, Progress())
    write_text(folder.metrics, "")
    folder.record(settings := flatten(config), RunInputs(**inputs, given=settings, bundled={}))
    folder.write("result.json", result)
    return result
