"""How a run came to its model, for the score page and for a researcher. Imports no JAX."""

from collections.abc import Sequence

from pib_jax.evaluation.score_text import of_accuracy
from pib_jax.pages.names import shown
from pib_jax.store.headline import MEASURES, SPLIT_NAMES, measure_name, show, show_merit
from pib_jax.store.result import (
    PARENT_FILE,
    Overlap,
    ProbeComparison,
    Result,
    first_blocks,
    method_of,
)
from pib_jax.targets.rates import of_interval

_PROBE_ALONE = " For that probe as a model, add --config.train.probe_only=True in a new --workdir."


def of_run(result: Result) -> dict[str, str]:
    """By title. They name no path."""
    parts = ", ".join(
        f"{part} {size:,}" for part, size in result["parameters_by_partition"].items()
    )
    speed = result["train_images_per_second"]
    rows = {
        "Run": f"{result['method']}, {result['recipe']} recipe, seed {result['seed']}",
        "Trained": f"{result['trainable_parameters']:,} parameters ({parts})",
        "Validation": _validation(result),
        "Test": _test(result),
        "Speed": (f"{speed:,.1f} images/s in training, " if speed else "")
        + f"{result['precision']} on {result['devices']} x {result['hardware']['device']}, "
        f"peak memory {result['peak_memory_mb']:,} MB",
    }
    return {title: text for title, text in rows.items() if text}


def of_model(result: Result) -> str:
    backbone = result["backbone"]
    return (
        f"The model is {method_of(result)} on {shown(backbone['name'])}"
        f"{first_blocks(result)} (licence: {backbone['licence']}) at {result['image_size']} px"
        f"{', with a patch head' * ('patch_head' in result)}. "
        f"The run kept {_kept(result)}."
    )


def of_folds(result: Result) -> str:
    if "folds" not in result:
        return ""
    return (
        f"It has learnt from all {result['data']['images']['train']:,} training images. To score "
        f"those, the training was repeated {result['folds']} times, each without one fold of them."
    )


def of_probe(result: Result) -> str:
    """Whether tuning paid, if the run kept that."""
    probe = result["probe"]
    return _verdict(result, probe) if probe and result["model"]["candidate"] != "probe" else ""


def page_text(result: Result, data: str, split: str, own_data: bool) -> tuple[str, list[str]]:
    """The title of a score page, and its sentences about the model."""
    notes = [of_model(result), of_folds(result) * own_data]
    if own_data and (probe := result["probe"]) and probe["split"] == split:
        notes.insert(0, of_probe(result))
    return f"The score on the {SPLIT_NAMES[split]} images of {shown(data)}", notes


def overlap_warnings(overlaps: Sequence[Overlap], scored: str | None) -> list[str]:
    """Of the splits other than the one whose headline is shown."""
    return [
        f"{one['images']:,} {SPLIT_NAMES[one['split']]} image(s) {one['what']}."
        for one in overlaps
        if one["split"] != scored
    ]


def _validation(result: Result) -> str:
    measure, score = result["headline"]["measure"], result["val_score"]
    if result["val_accuracy"] is None and score is not None:
        return f"{measure_name(measure)} {show_merit(measure, score, 2)}"
    if "folds" in result:
        return f"{result['val_accuracy']:.2f}% in {result['folds']} folds"
    images, leaked = result["data"]["images"].get("val", 0), _leaked(result, "val")
    text = of_accuracy(result["val_accuracy"], images) + ", leaks included" * bool(leaked)
    if score is None or score == result["val_accuracy"]:
        return text
    name = measure_name(measure) + " without them" * (0 < leaked < images)
    return f"{text}; selected on its {name}, {show(measure, score, 2)}"


def _test(result: Result) -> str:
    if result["headline"]["split"] == "folds" or (
        "scores" in result and not result["test_accuracy"]
    ):
        return ""
    text = of_accuracy(result["test_accuracy"], images := result["test_images"])
    if (balanced := result["test_balanced_accuracy"]) is None:
        return text
    spread = of_interval(result["test_interval"], result.get("test_groups", images), images)
    text += ", leaks included" * bool(_leaked(result, "test"))
    return f"{text}{spread}; balanced {balanced:.2f}%"


def _leaked(result: Result, split: str) -> int:
    return sum(one["images"] for one in result.get("overlaps", []) if one["split"] == split)


def _kept(result: Result) -> str:
    kept, refit = result["model"]["candidate"], "refit_of" in result
    where = f"on the {SPLIT_NAMES['folds' if 'folds' in result else 'val']} images"
    if result["model"]["file"] == PARENT_FILE:
        return f"the linear probe that it started from, which nothing beat {where}"
    probe = "patch head" if "patch_head" in result else "linear probe"
    if kept == "probe" and not result["epochs"]:
        return f"a {probe}, with no tuning"
    if kept == "probe":
        beaten = result.get("beaten_val_score", result.get("beaten_val_accuracy", 0))
        score = show_merit(measure := result["headline"]["measure"], beaten, 2)
        less = "less" if MEASURES[measure].sign > 0 else "worse"
        return f"the {probe}, because tuning scored {less} {where} ({score})"
    if kept == "start":
        start = "model" if result.get("started_from") else "linear probe"
        why = f", because no epoch of tuning beat that {where}"
        return f"the {start} that it started from (epoch 0){'' if refit else why}"
    return f"epoch {result['selected_epoch']} of {result['epochs']}"


def _verdict(result: Result, probe: ProbeComparison) -> str:
    """In the headline's measure, and on its images."""
    headline, theirs = result["headline"], probe["score"]
    if theirs is None or headline["value"] is None:
        return ""
    won = MEASURES[measure := headline["measure"]].sign * (headline["value"] - theirs) > 0
    text = (
        f"Tuning {'beat' if won else 'did not beat'} a linear probe, whose "
        f"{measure_name(headline['measure'])} on those {SPLIT_NAMES[probe['split']]} images is "
        f"{show(measure, theirs, 2)}."
    )
    wins, losses = probe["only_tuned_right"], probe["only_probe_right"]
    if probe["split"] == "val":
        text += " These images also chose the epoch, which favours tuning."
    elif "balanced_p_value" in probe and headline["value"] != theirs:
        text += f" That gap {_weight(probe['balanced_p_value'])}."
    elif "scores" in result:
        text += f" That gap {_weight(probe['p_value'])}."
    elif measure == "accuracy" and probe["unit"] and wins != losses:
        counts = f"alone gets {wins} right and the probe alone {losses}"
        if probe["unit"] == "groups":
            counts = f"does better on {wins} groups of images and the probe on {losses}"
        text += f" Tuning {counts}, a gap that {_weight(probe['p_value'])}."
    return text + _PROBE_ALONE * (not won)


def _weight(p_value: float) -> str:
    verdict = "could be chance" if p_value >= 0.05 else "is unlikely to be chance"
    return f"{verdict} (p = {p_value:.2g})"
