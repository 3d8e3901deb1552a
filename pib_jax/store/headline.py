"""The record of the score that leads. Its sentences are passed on, so they hold no path."""

import math
from typing import Literal, NamedTuple, TypedDict

Measure = Literal[
    "accuracy",
    "balanced_accuracy",
    "mean_average_precision",
    "quadratic_kappa",
    "mean_absolute_error",
]


class Scale(NamedTuple):
    """How to read a measure."""

    guess: str = "always naming one class"  # The best that can be done without the images.
    percent: bool = True
    sign: int = 1  # -1 if lower is better.
    covers: str = "classes"
    in_percent: str = "Accuracy"  # What `Scores.percent` is.


MEASURES: dict[str, Scale] = {
    "accuracy": Scale(),
    "balanced_accuracy": Scale(),
    "mean_average_precision": Scale(
        "ranking the images at random", covers="labels", in_percent="Mean average precision"
    ),
    "quadratic_kappa": Scale(
        "always naming one grade", percent=False, covers="grades", in_percent="Quadratic kappa"
    ),
    "mean_absolute_error": Scale(
        "always saying the median", percent=False, sign=-1, in_percent="R²"
    ),
}
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLIT_NAMES |= {"trainval": "training and validation", "calibration": "calibration"}
SPLIT_NAMES |= {"folds": "cross-validated"}
OF_VALIDATION = "The validation images helped to choose this model, so their score is too high."


class Headline(TypedDict):
    """On the test split, or without one on the folds or validation split."""

    measure: Measure  # Such as `accuracy` or `balanced_accuracy`.
    value: float | None  # The score. Null if no held-out image is new to the model.
    interval: list[float] | None  # At 95%, counting a group once.
    split: str | None  # `test`, `folds` or `val`.
    images: int  # How many `value` counts.
    groups: int  # How many groups those are in.
    classes: list[str] | None  # The classes that those images have. Early releases do not say.
    model_classes: int  # How many the model knows.
    chance: float | None  # What the best constant guess scores.
    left_out: int  # The split's other images, which are not new to the model.
    value_on_all: float | None  # The score with those too.
    cautions: list[str]  # Sentences on what limits the score.
    commonest_share: float | None  # The plain accuracy of always naming one class.
    calibration_error: float | None  # The mean gap between confidence and accuracy, in points.
    uncalibrated_error: float | None  # The same without the temperature.


def unscored(measure: Measure, model_classes: int, *cautions: str) -> Headline:
    return Headline(
        measure=measure,
        value=None,
        interval=None,
        split=None,
        images=0,
        groups=0,
        classes=[],
        model_classes=model_classes,
        chance=None,
        left_out=0,
        value_on_all=None,
        cautions=list(cautions),
        commonest_share=None,
        calibration_error=None,
        uncalibrated_error=None,
    )


def measure_name(measure: str) -> str:
    return measure.replace("_", " ")


def decimals(measure: str, value: float, usual: int) -> int:
    """`usual` is for percentages. Any other score gets as many digits as those have."""
    if MEASURES[measure].percent:
        return usual
    size = math.floor(math.log10(abs(value))) if MEASURES[measure].sign < 0 and value else 0
    return max(usual + 1 - size, 0)


def show(measure: str, value: float, usual: int = 1) -> str:
    return f"{value:.{decimals(measure, value, usual)}f}" + "%" * MEASURES[measure].percent


def show_merit(measure: str, merit: float, usual: int = 1) -> str:
    """A merit is the score, or minus the score where lower is better."""
    return show(measure, MEASURES[measure].sign * merit, usual)


def show_ends(measure: str, interval: list[float] | tuple[float, float]) -> str:
    return " to ".join(show(measure, end).removesuffix("%") for end in interval)


def about_chance(headline: Headline) -> list[str]:
    """A sentence, if the interval reaches down to what a constant answer scores."""
    interval, chance = headline["interval"], headline["chance"]
    scale = MEASURES[measure := headline["measure"]]
    if not interval or chance is None or all(scale.sign * (end - chance) > 0 for end in interval):
        return []
    return [
        f"It may be no better than guessing: {scale.guess} would score {show(measure, chance)}."
    ]
