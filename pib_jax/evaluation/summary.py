"""A run's result, for a person to read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pib_jax.evaluation import threshold_text
from pib_jax.store.result import Overlap, ProbeComparison, Result, first_blocks, method_of
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets import rates

_SPLITS = {"train": "training", "val": "validation", "trainval": "training and validation"}
_SPLITS["test"] = "test"
_PROBE_ALONE = " For that probe as a model, add --config.train.probe_only=True in a new --workdir."


def summarise(result: Result, workdir: Path) -> str:
    data, backbone = result["data"], result["backbone"]
    parts = ", ".join(
        f"{part} {size:,}" for part, size in result["parameters_by_partition"].items()
    )
    speed, thresholds = result["train_images_per_second"], RunFolder(workdir).thresholds()
    tested, balanced = result["test_images"], result["test_balanced_accuracy"]
    spread = _spread(result["test_interval"], result.get("test_groups", tested), tested, balanced)
    rows = {
        "Run": f"{result['method']}, {result['recipe']} recipe, seed {result['seed']}",
        "Data": f"{data['name']} ({'official' if data['official'] else 'unofficial'} split), "
        f"{len(result['classes'])} classes",
        "Backbone": f"{backbone['name']}{first_blocks(result)} at {result['image_size']} px "
        f"(licence: {backbone['licence']})",
        "Trained": f"{result['trainable_parameters']:,} parameters ({parts})",
        "Kept": _kept(result),
        "Validation": _accuracy(result["val_accuracy"], data["images"].get("val", 0)),
        "Test": _accuracy(result["test_accuracy"], tested) + spread,
        "Also": "; ".join(
            f"{_accuracy(test['accuracy'], test['images'])} in {name}, "
            f"among its {test['classes']} classes"
            for name, test in result.get("other_tests", {}).items()
        ),
        "Probe": _verdict(probe) if (probe := _beside_probe(result)) else "",
        "Refit": _refit(result),
        "Foreign": threshold_text.of_limit(limit) if (limit := thresholds["foreign"]) else "",
        "Threshold": threshold_text.of_point(at) if (at := thresholds["operating_point"]) else "",
        "Warning": " ".join(_warnings(result)),
        "Speed": (f"{speed:,.1f} images/s in training, " if speed else "")
        + f"{result['precision']} on {result['devices']} x {result['hardware']['device']}, "
        f"peak memory {result['peak_memory_mb']:,} MB",
        "Saved in": str(workdir),
        "Report": str(page) if (page := workdir / "report.html").is_file() else "",
    }
    return "\n".join(f"{name:<11} {text}" for name, text in rows.items() if text)


def describe_score(score: dict[str, Any]) -> str:
    """What `pib evaluate` prints."""
    text = "Accuracy {accuracy:.2f}% on {images} {split} images of {data}".format(**score)
    text += _spread(score["interval"], score["groups"], score["images"], score["balanced_accuracy"])
    if "operating_point" in score:
        text += f"\nAt the operating point: {threshold_text.of_cost(score['operating_point'])}"
    if "foreign" in score:
        text += f"\nMarked foreign: {rates.show(score['foreign'])}"
    return text


def page_text(result: Result, data: str, split: str, own_data: bool) -> tuple[str, list[str]]:
    """The title of a score page, and its sentences about the model."""
    name, probe = _SPLITS[split], _beside_probe(result)
    notes = [_verdict(probe)] if probe and own_data and probe["split"] == split else []
    if own_data and split != "test":
        notes.append(f"The {name} images had a part in making this model, so their score is high.")
    notes.append(
        f"The model is {method_of(result)} on {result['backbone']['name']}{first_blocks(result)} "
        f"(licence: {result['backbone']['licence']}) at {result['image_size']} px. "
        f"The run kept {_kept(result)}."
    )
    return f"The score on the {name} images of {data}", notes


def chance_warning(interval: Sequence[float], commonest_share: float) -> list[str]:
    """A sentence, if the accuracy's interval reaches down to what a constant answer scores."""
    if interval[0] > commonest_share:
        return []
    return [
        "This accuracy is within chance: always naming the commonest class would score "
        f"{commonest_share:.1f}%. If the classes differ much in size, go by the balanced accuracy."
    ]


def calibration_warning(error: float, uncalibrated: float) -> list[str]:
    if round(error, 1) <= round(uncalibrated, 1):
        return []
    return [
        f"The temperature made the confidence worse on these images: it is {error:.1f} points from "
        f"accuracy, against {uncalibrated:.1f} without it. More validation images would help."
    ]


def seen_warnings(result: Result) -> list[str]:
    return [
        f"{test['seen']:,} of the {test['images']:,} images of {name} are training or validation "
        "images, so that score is too high."
        for name, test in result.get("other_tests", {}).items()
        if test["seen"]
    ]


def overlap_warnings(overlaps: Sequence[Overlap]) -> list[str]:
    sentences = []
    for one in overlaps:
        images, rest = f"{one['images']:,} {_SPLITS[one['split']]} image(s)", one["rest_accuracy"]
        others = "" if rest is None else f"; the others score {rest:.2f}%"
        sentences.append(f"{images} {one['what']}, so that score is too high{others}.")
    return sentences


def over_groups(groups: int, images: int) -> str:
    """To follow an interval."""
    return f", counting {groups:,} groups" if groups < images else ""


def _warnings(result: Result) -> Iterator[str]:
    yield from overlap_warnings(result.get("overlaps", []))
    if count := result.get("data_warnings"):
        yield f"The data drew {count} warning(s), which `pib check` repeats."
    if score := result.get("headline"):
        yield from chance_warning(score["interval"], score["commonest_share"])
        yield from calibration_warning(score["calibration_error"], score["uncalibrated_error"])
    yield from seen_warnings(result)


def _refit(result: Result) -> str:
    if not (source := result.get("refit_of")):
        return ""
    score = _accuracy(source["test_accuracy"], source["test_images"])
    return (
        f"It learnt from all of the images. Its calibration and thresholds are those of "
        f"{source['run']} (test: {score})."
    )


def _kept(result: Result) -> str:
    kept, refit = result["model"]["candidate"], "refit_of" in result
    if kept == "probe" and not result["epochs"]:
        return "a linear probe, with no tuning"
    if kept == "probe":
        return (
            "the linear probe, because tuning scored less on the validation images "
            f"({result['beaten_val_accuracy']:.2f}%)"
        )
    if kept == "start":
        start = "model" if result.get("started_from") else "linear probe"
        why = ", because no epoch of tuning beat that on the validation images"
        return f"the {start} that it started from (epoch 0){'' if refit else why}"
    return f"epoch {result['selected_epoch']} of {result['epochs']}"


def _beside_probe(result: Result) -> ProbeComparison | None:
    return None if result["model"]["candidate"] == "probe" else result["probe"]


def _verdict(probe: ProbeComparison) -> str:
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
    return text + _PROBE_ALONE * (wins <= losses)


def _spread(interval: list[float] | None, groups: int, images: int, balanced: float | None) -> str:
    if not interval:
        return ""
    ends = "{:.1f} to {:.1f}".format(*interval)
    return f" (95% interval {ends}{over_groups(groups, images)}); balanced {balanced:.2f}%"


def _accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
