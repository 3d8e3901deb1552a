"""A score in words, wherever a model is shown. Imports no JAX."""

from collections.abc import Sequence
from typing import Any

from pib_jax.evaluation import threshold_text
from pib_jax.store.headline import MEASURES, SPLIT_NAMES, Headline, measure_name, show
from pib_jax.store.result import Result, unscored_refit
from pib_jax.targets import Target, rates

_NAMED_CLASSES = 5


def headline_text(result: Result) -> str:
    """The score that leads, wherever the model is shown. Its `cautions` belong beside it."""
    if not (source := unscored_refit(result)):
        return describe_headline(result["headline"], result["classes"])
    text = "No score of its own, since it learnt from all of the images."
    if "headline" not in source:
        return text
    theirs = describe_headline(source["headline"], result["classes"])
    return f"{text} Of the run that it repeats: {theirs[0].lower()}{theirs[1:]}"


def cautions_of(result: Result) -> list[str]:
    """The sentences that belong beside `headline_text`."""
    source = unscored_refit(result)
    if not source or "headline" in source:
        return (source or result)["headline"]["cautions"]
    return [
        "Of the run that it repeats, it kept only the plain test accuracy "
        f"({of_accuracy(source['test_accuracy'], source['test_images'])}), which counts any copies "
        "of training images, and hides small classes. `pib evaluate` on that run gives its score."
    ]


def describe_headline(headline: Headline, classes: Sequence[str], data: str = "") -> str:
    """`classes` are the model's, and `data` names the images' source."""
    if not headline["split"]:
        return "No score, since no held-out images were scored."
    name, left_out = measure_name(headline["measure"]), headline["left_out"]
    images = f"{SPLIT_NAMES[headline['split']]} images" + f" of {data}" * bool(data)
    measure, on_all = headline["measure"], headline["value_on_all"] or 0.0
    if headline["value"] is None and headline["images"]:
        return f"No score, since the {headline['images']:,} {images} cannot give one."
    if headline["value"] is None:
        return (
            f"No score, since none of the {left_out:,} {images} is new to the model. "
            f"Their {name} of {show(measure, on_all, 2)} says little about new images."
        )
    text = f"{name.capitalize()} {show(measure, headline['value'], 2)}"
    text += f" on {headline['images']:,} {images}"
    text += rates.of_interval(headline["interval"], headline["groups"], headline["images"], measure)
    text += "." if headline["classes"] is None else f", covering {coverage(headline, classes)}."
    if left_out:
        text += (
            f" Counting the {left_out:,} image(s) that are not new to the model, it would be "
            f"{show(measure, on_all, 2)}."
        )
    return text


def coverage(headline: Headline, classes: Sequence[str]) -> str:
    covered, total = headline["classes"] or [], headline["model_classes"]
    kinds = MEASURES[headline["measure"]].covers
    if len(covered) == total:
        return f"all {total:,} {kinds}"
    text, missing = f"only {len(covered):,} of the {total:,} {kinds}", set(classes) - set(covered)
    if 0 < len(missing) < len(covered) and len(missing) <= _NAMED_CLASSES:
        return f"{text} (not {', '.join(sorted(missing))})"
    return text + f" ({', '.join(covered)})" * (len(covered) <= _NAMED_CLASSES)


def describe_score(score: dict[str, Any], target: Target[Any]) -> str:
    """What `pib evaluate` prints."""
    headline = score["headline"]
    names = [*score.get("recall", target.names)]
    lines = [describe_headline(headline, names, score["data"]), *headline["cautions"]]
    first, *more = target.in_words(score)
    lines += [f"On all {score['images']:,} images: {first}", *more]
    text = "\n".join(lines)
    if "operating_point" in score:
        text += f"\nAt the operating point: {threshold_text.of_cost(score['operating_point'])}"
    if "foreign" in score:
        text += f"\nMarked foreign: {rates.show(score['foreign'])}"
    if groups := score.get("by_group"):
        text += f"\nWith one verdict for each of {groups['count']:,} groups: "
        text += target.in_words(groups | {"groups": 0, "images": 0})[0]
        if cost := groups.get("operating_point"):
            text += f"\nThose at the operating point: {threshold_text.of_cost(cost)}"
    if regions := score.get("regions"):
        text += (
            f"\nOf {regions['peak_inside']['images']:,} images with a marked region, the heat map "
            f"peaks inside it for {rates.show(regions['peak_inside'])}. The regions cover "
            f"{regions['area']:.1f}% of an image, and hold {regions['heat_inside']:.1f}% of its "
            "heat."
        )
    return text


def of_accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
