"""The record of the score that leads. Its sentences are passed on, so they hold no path."""

from typing import Literal, TypedDict

Measure = Literal["accuracy", "balanced_accuracy"]
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}
SPLIT_NAMES |= {"trainval": "training and validation", "calibration": "calibration"}
SPLIT_NAMES |= {"folds": "cross-validated"}
OF_VALIDATION = "The validation images had a part in making this model, so their score is high."


class Headline(TypedDict):
    """On the test split, or without one on the folds or validation split. In percent."""

    measure: Measure
    value: float | None  # None if no held-out image is new to the model.
    interval: list[float] | None  # At 95%, counting a group once.
    split: str | None
    images: int  # That `value` counts, and the groups that they are in.
    groups: int
    classes: list[str] | None  # That those images have. Runs of early releases do not say.
    model_classes: int
    chance: float | None  # The most that always naming one class scores, in this measure.
    left_out: int  # The split's other images, which are not new to the model.
    value_on_all: float | None  # With those too.
    cautions: list[str]
    commonest_share: float | None  # The plain accuracy of always naming one class.
    calibration_error: float | None
    uncalibrated_error: float | None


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


def about_chance(headline: Headline) -> list[str]:
    """A sentence, if the interval reaches down to what a constant answer scores."""
    interval, chance = headline["interval"], headline["chance"]
    if not interval or chance is None or interval[0] > chance:
        return []
    return [
        f"It may be no better than guessing: always naming one class would score {chance:.1f}%."
    ]
