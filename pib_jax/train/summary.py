"""A run's result, for a person to read."""

from pathlib import Path
from typing import Any

_SPLITS = {"train": "training", "val": "validation", "trainval": "training and validation"}
_SPLITS["test"] = "test"


def summarise(result: dict[str, Any], workdir: Path) -> str:
    data, backbone = result["data"], result["backbone"]
    parts = ", ".join(
        f"{part} {size:,}" for part, size in result["parameters_by_partition"].items()
    )
    speed = result["train_images_per_second"]
    rows = {
        "Run": f"{result['method']}, {result['recipe']} recipe, seed {result['seed']}",
        "Data": f"{data['name']} ({'official' if data['official'] else 'unofficial'} split), "
        f"{len(result['classes'])} classes",
        "Backbone": f"{backbone['name']} at {result['image_size']} px "
        f"(licence: {backbone['licence']})",
        "Trained": f"{result['trainable_parameters']:,} parameters ({parts})",
        "Kept": f"epoch {result['selected_epoch']} of {result['epochs']}",
        "Validation": _accuracy(result["val_accuracy"], data["images"].get("val", 0)),
        "Test": _accuracy(result["test_accuracy"], result["test_images"]) + _spread(result),
        "Probe": _verdict(result["probe"]) if result["probe"] else "",
        "Speed": (f"{speed:,.1f} images/s in training, " if speed else "")
        + f"{result['precision']} on {result['devices']} x {result['hardware']['device']}, "
        f"peak memory {result['peak_memory_mb']:,} MB",
        "Saved in": str(workdir),
        "Report": str(page) if (page := workdir / "report.html").is_file() else "",
    }
    return "\n".join(f"{name:<11} {text}" for name, text in rows.items() if text)


def page_text(
    result: dict[str, Any], data: str, split: str, own_data: bool
) -> tuple[str, list[str]]:
    """The title of a score page, and its sentences about the model."""
    name, probe = _SPLITS[split], result["probe"]
    notes = [_verdict(probe)] if probe and own_data and probe["split"] == split else []
    if own_data and split != "test":
        notes.append(f"The {name} images had a part in making this model, so their score is high.")
    notes.append(
        f"The model is {result['method']} on {result['backbone']['name']} (licence: "
        f"{result['backbone']['licence']}) at {result['image_size']} px, from epoch "
        f"{result['selected_epoch']} of {result['epochs']}."
    )
    return f"The score on the {name} images of {data}", notes


def _verdict(probe: dict[str, Any]) -> str:
    wins, losses = probe["only_tuned_right"], probe["only_probe_right"]
    outcome = "beat" if wins > losses else "did not beat"
    text = (
        f"Tuning {outcome} a linear probe, which scores {probe['accuracy']:.2f}% on the "
        f"{_SPLITS[probe['split']]} images (balanced {probe['balanced_accuracy']:.2f}%)."
    )
    if probe["split"] != "test":
        text += " These images also chose the epoch, which favours tuning."
    elif wins != losses:
        weight = "could be chance" if probe["p_value"] >= 0.05 else "is unlikely to be chance"
        text += (
            f" Tuning alone gets {wins} right and the probe alone {losses}, a gap that {weight} "
            f"(p = {probe['p_value']:.2g})."
        )
    return text + " For a probe alone, use --config.method=linear." * (wins <= losses)


def _spread(result: dict[str, Any]) -> str:
    if not result["test_interval"]:
        return ""
    low, high = result["test_interval"]
    return (
        f" (95% interval {low:.1f} to {high:.1f}); balanced {result['test_balanced_accuracy']:.2f}%"
    )


def _accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
