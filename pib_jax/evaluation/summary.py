"""What a run prints at its end: what its model can be trusted for, and what to do next."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from pib_jax.data.readers.arrays import IN_MEMORY
from pib_jax.data.readers.inventory import counted
from pib_jax.evaluation import details, threshold_text
from pib_jax.evaluation.score_text import cautions_of, describe_headline, headline_text
from pib_jax.store.headline import MEASURES, Headline, about_chance
from pib_jax.store.result import PARENT_FILE, Result, unscored_refit
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.thresholds import Thresholds
from pib_jax.targets import rates, stored_target

_LISTED_CLASSES, _WEAKEST_CLASSES = 6, 3
_WIDE = 10  # In points. More labels would narrow such an interval.
_NEXT_LINE = "\n" + " " * 12


def summarise(result: Result, workdir: Path) -> str:
    """The `tuned` recipe is for those who want a model. Any other gets the figures too."""
    thresholds = (folder := RunFolder(workdir)).thresholds()
    rows = {
        "Score": [headline_text(result)],
        "Figures": _figures(result),
        "Classes": [*_classes(result)],
        "Caution": cautions_of(result),
        "Also": [*_other_tests(result)],
    }
    rows |= (_in_brief if result["recipe"] == "tuned" else _in_figures)(result, thresholds)
    rows |= {"Saved in": [str(workdir)], "Next": [*_next_steps(result, folder, thresholds)]}
    return "\n".join(
        f"{title:<11} {_NEXT_LINE.join(lines)}" for title, lines in rows.items() if any(lines)
    )


def _in_brief(result: Result, thresholds: Thresholds) -> dict[str, list[str]]:
    return {
        "Threshold": [*_threshold(thresholds)],
        "Trust": [*_trust(result, thresholds)],
        "Model": [_model(result)],
    }


def _in_figures(result: Result, thresholds: Thresholds) -> dict[str, list[str]]:
    point, limit = thresholds["operating_point"], thresholds["foreign"]
    return {
        "Threshold": [threshold_text.of_point(point)] if point else [],
        "Trust": [*_trust(result, thresholds)],
        "Model": [details.of_model(result)],
        "Probe": [details.of_probe(result)],
        "Foreign": [threshold_text.of_limit(limit)] if limit else [],
        "Groups": [result.get("grouping", "")],
        **{title: [text] for title, text in details.of_run(result).items()},
        "Leaks": details.overlap_warnings(result.get("overlaps", []), result["headline"]["split"]),
    }


def _figures(result: Result) -> list[str]:
    """Without the headline's own, which they begin with."""
    if "scores" not in result:
        return []
    first, *more = stored_target(result).in_words(result["scores"])
    return [f"{line[0].upper()}{line[1:]}." for line in (first.partition("; ")[2], *more) if line]


def _classes(result: Result) -> Iterator[str]:
    ranked = sorted(result.get("class_recall", {}).items(), key=lambda one: one[1]["percent"])
    shown = ranked if len(ranked) <= _LISTED_CLASSES else ranked[:_WEAKEST_CLASSES]
    if shown:
        which = "each class" if shown is ranked else f"the {len(shown)} weakest classes"
        yield f"How often it recognises {which}, with 95% intervals:"
    width = max((len(repr(name)) for name, _ in shown), default=0)
    for name, rate in shown:
        yield f"{name!r:<{width}}  {rates.show(rate)} of {counted(rate['images'], 'image(s)')}"


def _other_tests(result: Result) -> Iterator[str]:
    for name, test in result.get("other_tests", {}).items():
        headline = test["headline"] | {"model_classes": len(result["classes"])}
        text = describe_headline(headline, result["classes"], name)
        yield f"{text} The model chose among its {test['classes']} classes."
        yield from test["headline"]["cautions"]


def _threshold(thresholds: Thresholds) -> Iterator[str]:
    if point := thresholds["operating_point"]:
        text = (
            f"It catches at least {100 * point['recall']:g}% of {threshold_text.target_of(point)}, "
            f"with {100 * point['confidence']:g}% confidence"
        )
        alarms = rates.show(point["cost"]["false_alarms"])
        yield (
            text
            + f", and raises a false alarm on {alarms} of the other images" * bool(alarms)
            + "."
        )


def _trust(result: Result, thresholds: Thresholds) -> Iterator[str]:
    if unscored_refit(result):
        yield "With no image held out, its confidence is not calibrated."
    if result["headline"]["value"] is None:
        return
    if result["headline"]["split"] == "folds":
        yield "Each image was scored by a copy of the model that was trained without it."
    yield "Expect this score only on images like yours, taken in the same way."
    if limit := thresholds["foreign"]:
        yield (
            "Blank or very different images are marked `foreign`, and so are up to "
            f"{100 * limit['at_most']:g}% of normal ones. A new class may pass unmarked."
        )


def _model(result: Result) -> str:
    backbone, images = result["backbone"], result["data"]["images"]
    name = f"{backbone['name']} (licence: {backbone['licence']})"
    probe = "A patch head" if "patch_head" in result else "A linear probe"
    text = {"probe": f"{probe} on {name}", "tuned": f"{name}, tuned"}.get(
        result["model"]["candidate"], f"The starting model on {name}"
    )
    text += f" at {result['image_size']} px"
    if result["model"]["file"] == PARENT_FILE:
        return f"{text}. It is the one that the run started from, since training did no better."
    if result["epochs"] and result["model"]["candidate"] != "tuned":
        return f"{text}. Tuning did no better."
    return f"{text}, from {images['train']:,} images." if "folds" in result else f"{text}."


def _is_wide(headline: Headline) -> bool:
    """An error's interval is set against the error of guessing."""
    if not (interval := headline["interval"]):
        return False
    whole = 100 if MEASURES[headline["measure"]].percent else headline["chance"] or 1
    return 100 * (interval[1] - interval[0]) > _WIDE * whole


def _next_steps(result: Result, folder: RunFolder, thresholds: Thresholds) -> Iterator[str]:
    """Each is a command that runs as it is printed, once its capitals are filled in."""
    path, headline = str(folder.path), result["headline"]
    run = shlex.quote(f"./{path}" if path.startswith("-") else path)
    if (page := folder.path / "report.html").is_file():
        yield f"See its mistakes and the details: {page}"
    source = folder.settings()["data.source"]
    if (count := result.get("data_warnings")) and not source.startswith(IN_MEMORY):
        warnings = counted(count, "warning(s)")
        yield f"Read the {warnings} about your data: pib check {shlex.quote(source)}"
    if headline["value"] is None:
        yield f"Score it on other labelled images: pib evaluate {run} --data=PHOTOS"
    if result["recipe"] != "tuned":
        return
    sizes = {name: rate["images"] for name, rate in result.get("class_recall", {}).items()}
    # One class that outnumbers all the others is most likely the normal one.
    usual = max(sizes, key=sizes.__getitem__, default="")
    rare = headline["measure"] == "balanced_accuracy" and 2 * sizes.get(usual, 0) > sum(
        sizes.values()
    )
    if rare and not thresholds["operating_point"] and result["val_accuracy"] is not None:
        flag = shlex.quote(f"--all_but={usual}")
        yield f"Miss fewer of the rarer images, for more false alarms: pib threshold {run} {flag}"
    if _is_wide(headline):
        yield f"Find the images to label next: pib suggest {run} UNLABELLED --output=next"
    if not about_chance(headline):
        yield f"Label new images: pib predict {run} PHOTOS --output=labels.csv"
        yield f"Ship it: pib export {run} --output=model"
