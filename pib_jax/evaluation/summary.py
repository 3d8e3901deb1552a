"""A run's result, for a person to read."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pib_jax.evaluation import threshold_text
from pib_jax.pages.names import shown
from pib_jax.store.headline import SPLIT_NAMES, Headline, measure_name
from pib_jax.store.result import (
    PARENT_FILE,
    Overlap,
    ProbeComparison,
    Result,
    first_blocks,
    method_of,
)
from pib_jax.store.run_folder import RunFolder
from pib_jax.targets import rates

_PROBE_ALONE = " For that probe as a model, add --config.train.probe_only=True in a new --workdir."
_NAMED_CLASSES = 5
_NEXT_LINE = "\n" + " " * 12


def headline_text(result: Result) -> str:
    """The score that leads, wherever the model is shown. Its `cautions` belong beside it."""
    if not (source := result.get("refit_of")):
        return describe_headline(result["headline"], result["classes"])
    text = "No score of its own, since it learnt from all of the images."
    if "headline" not in source:
        return text
    theirs = describe_headline(source["headline"], result["classes"])
    return f"{text} Of the run that it repeats: {theirs[0].lower()}{theirs[1:]}"


def cautions_of(result: Result) -> list[str]:
    """The sentences that belong beside `headline_text`."""
    source = result.get("refit_of")
    if not source or "headline" in source:
        return (source or result)["headline"]["cautions"]
    return [
        "Of the run that it repeats, it kept only the plain test accuracy "
        f"({_accuracy(source['test_accuracy'], source['test_images'])}), which counts any copies "
        "of training images, and hides small classes. `pib evaluate` on that run gives its score."
    ]


def describe_headline(headline: Headline, classes: Sequence[str], data: str = "") -> str:
    """`classes` are the model's, and `data` names the images' source."""
    if not headline["split"]:
        return "No score, since no held-out images were scored."
    name, left_out = measure_name(headline["measure"]), headline["left_out"]
    images = f"{SPLIT_NAMES[headline['split']]} images" + f" of {data}" * bool(data)
    if headline["value"] is None:
        return (
            f"No score, since none of the {left_out:,} {images} is new to the model. "
            f"Their {name} of {headline['value_on_all']:.2f}% says little about new images."
        )
    text = f"{name.capitalize()} {headline['value']:.2f}% on {headline['images']:,} {images}"
    text += _interval(headline["interval"], headline["groups"], headline["images"])
    text += "." if headline["classes"] is None else f", covering {coverage(headline, classes)}."
    if left_out:
        text += (
            f" With the {left_out:,} more that are not new to the model, it would be "
            f"{headline['value_on_all']:.2f}%."
        )
    return text


def coverage(headline: Headline, classes: Sequence[str]) -> str:
    covered, total = headline["classes"] or [], headline["model_classes"]
    if len(covered) == total:
        return f"all {total:,} classes"
    text, missing = f"only {len(covered):,} of the {total:,} classes", set(classes) - set(covered)
    if 0 < len(missing) < len(covered) and len(missing) <= _NAMED_CLASSES:
        return f"{text} (not {', '.join(sorted(missing))})"
    return text + f" ({', '.join(covered)})" * (len(covered) <= _NAMED_CLASSES)


def summarise(result: Result, workdir: Path) -> str:
    data, backbone = result["data"], result["backbone"]
    parts = ", ".join(
        f"{part} {size:,}" for part, size in result["parameters_by_partition"].items()
    )
    speed, thresholds = result["train_images_per_second"], RunFolder(workdir).thresholds()
    rows = {
        "Score": headline_text(result),
        "Caution": _NEXT_LINE.join(cautions_of(result)),
        "Run": f"{result['method']}, {result['recipe']} recipe, seed {result['seed']}",
        "Data": f"{data['name']} ({'official' if data['official'] else 'unofficial'} split), "
        f"{len(result['classes'])} classes",
        "Groups": result.get("grouping", ""),
        "Backbone": f"{backbone['name']}{first_blocks(result)} at {result['image_size']} px "
        f"(licence: {backbone['licence']})",
        "Trained": f"{result['trainable_parameters']:,} parameters ({parts})",
        "Kept": _kept(result),
        "Validation": _validation(result),
        "Test": _test(result),
        "Also": _NEXT_LINE.join(_other_tests(result)),
        "Probe": _verdict(result, probe) if (probe := _beside_probe(result)) else "",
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
    headline = score["headline"]
    lines = [describe_headline(headline, [*score["recall"]], score["data"]), *headline["cautions"]]
    spread = _interval(score["interval"], score["groups"], score["images"])
    lines.append(
        f"On all {score['images']:,} images: accuracy {score['accuracy']:.2f}%{spread}; "
        f"balanced {score['balanced_accuracy']:.2f}%"
    )
    text = "\n".join(lines)
    if "operating_point" in score:
        text += f"\nAt the operating point: {threshold_text.of_cost(score['operating_point'])}"
    if "foreign" in score:
        text += f"\nMarked foreign: {rates.show(score['foreign'])}"
    if groups := score.get("by_group"):
        text += (
            f"\nWith one verdict for each of {groups['count']:,} groups: accuracy "
            f"{groups['accuracy']:.2f}%{_interval(groups['interval'], 0, 0)}; "
            f"balanced {groups['balanced_accuracy']:.2f}%"
        )
        if cost := groups.get("operating_point"):
            text += f"\nThose at the operating point: {threshold_text.of_cost(cost)}"
    return text


def page_text(result: Result, data: str, split: str, own_data: bool) -> tuple[str, list[str]]:
    """The title of a score page, and its sentences about the model."""
    probe, backbone = _beside_probe(result), result["backbone"]
    notes = [_verdict(result, probe)] if probe and own_data and probe["split"] == split else []
    notes.append(
        f"The model is {method_of(result)} on {shown(backbone['name'])}"
        f"{first_blocks(result)} (licence: {backbone['licence']}) at {result['image_size']} px. "
        f"The run kept {_kept(result)}."
    )
    return f"The score on the {SPLIT_NAMES[split]} images of {shown(data)}", notes


def calibration_warning(error: float, uncalibrated: float) -> list[str]:
    if round(error, 1) <= round(uncalibrated, 1):
        return []
    return [
        f"The temperature made the confidence worse on these images: it is {error:.1f} points from "
        f"accuracy, against {uncalibrated:.1f} without it. More validation images would help."
    ]


def overlap_warnings(overlaps: Sequence[Overlap], scored: str | None) -> list[str]:
    """Of the splits other than the one whose headline is shown."""
    return [
        f"{one['images']:,} {SPLIT_NAMES[one['split']]} image(s) {one['what']}."
        for one in overlaps
        if one["split"] != scored
    ]


def _warnings(result: Result) -> Iterator[str]:
    headline = result["headline"]
    yield from overlap_warnings(result.get("overlaps", []), headline["split"])
    if count := result.get("data_warnings"):
        yield f"The data drew {count} warning(s), which `pib check` repeats."
    error, uncalibrated = headline["calibration_error"], headline["uncalibrated_error"]
    if error is not None and uncalibrated is not None:
        yield from calibration_warning(error, uncalibrated)


def _other_tests(result: Result) -> Iterator[str]:
    for name, test in result.get("other_tests", {}).items():
        headline = test["headline"] | {"model_classes": len(result["classes"])}
        text = describe_headline(headline, result["classes"], name)
        yield f"{text} The model chose among its {test['classes']} classes."
        yield from test["headline"]["cautions"]


def _validation(result: Result) -> str:
    images, leaked = result["data"]["images"].get("val", 0), _leaked(result, "val")
    text = _accuracy(result["val_accuracy"], images) + ", leaks included" * bool(leaked)
    if (score := result["val_score"]) == result["val_accuracy"]:
        return text
    name = measure_name(result["headline"]["measure"]) + " without them" * (0 < leaked < images)
    return f"{text}; selected on its {name}, {score:.2f}%"


def _test(result: Result) -> str:
    text = _accuracy(result["test_accuracy"], images := result["test_images"])
    if (balanced := result["test_balanced_accuracy"]) is None:
        return text
    spread = _interval(result["test_interval"], result.get("test_groups", images), images)
    text += ", leaks included" * bool(_leaked(result, "test"))
    return f"{text}{spread}; balanced {balanced:.2f}%"


def _leaked(result: Result, split: str) -> int:
    return sum(one["images"] for one in result.get("overlaps", []) if one["split"] == split)


def _refit(result: Result) -> str:
    if not (source := result.get("refit_of")):
        return ""
    return (
        f"It repeats {source['run']}. With no held-out images, it has no temperature and no "
        "operating point."
    )


def _kept(result: Result) -> str:
    kept, refit = result["model"]["candidate"], "refit_of" in result
    if result["model"]["file"] == PARENT_FILE:
        return "the linear probe that it started from, which nothing beat on the validation images"
    if kept == "probe" and not result["epochs"]:
        return "a linear probe, with no tuning"
    if kept == "probe":
        return (
            "the linear probe, because tuning scored less on the validation images "
            f"({result.get('beaten_val_score', result['beaten_val_accuracy']):.2f}%)"
        )
    if kept == "start":
        start = "model" if result.get("started_from") else "linear probe"
        why = ", because no epoch of tuning beat that on the validation images"
        return f"the {start} that it started from (epoch 0){'' if refit else why}"
    return f"epoch {result['selected_epoch']} of {result['epochs']}"


def _beside_probe(result: Result) -> ProbeComparison | None:
    return None if result["model"]["candidate"] == "probe" else result["probe"]


def _verdict(result: Result, probe: ProbeComparison) -> str:
    """In the headline's measure, and on its images."""
    headline, theirs = result["headline"], probe["score"]
    if theirs is None or headline["value"] is None:
        return ""
    won = headline["value"] > theirs
    text = (
        f"Tuning {'beat' if won else 'did not beat'} a linear probe, whose "
        f"{measure_name(headline['measure'])} on those {SPLIT_NAMES[probe['split']]} images is "
        f"{theirs:.2f}%."
    )
    wins, losses = probe["only_tuned_right"], probe["only_probe_right"]
    if probe["split"] != "test":
        text += " These images also chose the epoch, which favours tuning."
    elif "balanced_p_value" in probe and headline["value"] != theirs:
        text += f" That gap {_weight(probe['balanced_p_value'])}."
    elif headline["measure"] == "accuracy" and probe["unit"] and wins != losses:
        counts = f"alone gets {wins} right and the probe alone {losses}"
        if probe["unit"] == "groups":
            counts = f"does better on {wins} groups of images and the probe on {losses}"
        text += f" Tuning {counts}, a gap that {_weight(probe['p_value'])}."
    return text + _PROBE_ALONE * (not won)


def _weight(p_value: float) -> str:
    verdict = "could be chance" if p_value >= 0.05 else "is unlikely to be chance"
    return f"{verdict} (p = {p_value:.2g})"


def _interval(interval: list[float] | None, groups: int, images: int) -> str:
    if not interval:
        return ""
    counting = f", counting {groups:,} groups" * (groups < images)
    return f" (95% interval {interval[0]:.1f} to {interval[1]:.1f}{counting})"


def _accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
