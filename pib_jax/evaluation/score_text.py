"""A score in words, wherever a model is shown. Imports no JAX."""

from collections.abc import Sequence
from typing import Any

from pib_jax.evaluation import threshold_text
from pib_jax.store.headline import SPLIT_NAMES, Headline, measure_name
from pib_jax.store.result import Result, unscored_refit
from pib_jax.targets import rates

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
    if headline["value"] is None:
        return (
            f"No score, since none of the {left_out:,} {images} is new to the model. "
            f"Their {name} of {headline['value_on_all']:.2f}% says little about new images."
        )
    text = f"{name.capitalize()} {headline['value']:.2f}% on {headline['images']:,} {images}"
    text += of_interval(headline["interval"], headline["groups"], headline["images"])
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


def describe_score(score: dict[str, Any]) -> str:
    """What `pib evaluate` prints."""
    headline = score["headline"]
    lines = [describe_headline(headline, [*score["recall"]], score["data"]), *headline["cautions"]]
    spread = of_interval(score["interval"], score["groups"], score["images"])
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
            f"{groups['accuracy']:.2f}%{of_interval(groups['interval'], 0, 0)}; "
            f"balanced {groups['balanced_accuracy']:.2f}%"
        )
        if cost := groups.get("operating_point"):
            text += f"\nThose at the operating point: {threshold_text.of_cost(cost)}"
    return text


def of_interval(interval: list[float] | None, groups: int, images: int) -> str:
    if not interval:
        return ""
    counting = f", counting {groups:,} groups" * (groups < images)
    return f" (95% interval {interval[0]:.1f} to {interval[1]:.1f}{counting})"


def of_accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
