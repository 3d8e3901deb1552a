"""What `result.json`, `inputs.json` and `probe.json` hold. Accuracies are in percent.

A field that older runs lack is `NotRequired`, and so must be every field that is added later.
"""

from typing import Annotated, NotRequired, TypedDict

import msgspec


class DataRecord(TypedDict):
    name: str
    variant: str
    official: bool
    fingerprint: str
    images: dict[str, int]  # By split.


class ReadingRecord(TypedDict):
    """What `reading.json` holds."""

    edition: int  # Of the rules that turned the files into a data set.
    # The digests of each set of near-copies, if they were looked for.
    near_copies: list[list[Annotated[str, msgspec.Meta(pattern="^([0-9a-f]{2})*$")]]] | None


class BackboneRecord(TypedDict):
    name: str
    licence: str
    fingerprint: str
    pixel_mean: list[float]
    pixel_std: list[float]


class ExtensionRecord(TypedDict):
    copy: str  # The file, from the run's folder.
    sha256: str


class Inputs(TypedDict):
    """What a run learns from. It is stored when the run starts."""

    classes: list[str]
    data: DataRecord
    backbone: BackboneRecord
    extensions: NotRequired[dict[str, ExtensionRecord]]  # By the name that each one added.


class ProbeScore(TypedDict):
    c: float  # The inverse weight of its L2 penalty.
    val_accuracy: float | None
    split: str  # That of the next two, and of the comparison.
    accuracy: float
    balanced_accuracy: float


class Probe(ProbeScore):
    """A linear probe on the untouched backbone."""

    wrong: list[int]  # The images that it missed.
    val_wrong: NotRequired[list[int]]
    val_loss: NotRequired[float]  # After calibration.


class ProbeComparison(ProbeScore):
    only_tuned_right: int
    only_probe_right: int
    p_value: float  # McNemar's exact test.


class Hardware(TypedDict):
    platform: str
    device: str
    hosts: int
    cpu_cores: int | None


class Headline(TypedDict):
    """What qualifies the score on the test split, or without one on the validation split."""

    split: str
    interval: list[float]
    commonest_share: float  # The accuracy of always naming one class.
    calibration_error: float
    uncalibrated_error: float


class OtherTest(TypedDict):
    """A score on one of `data.other_tests`, where the model chooses among that set's classes."""

    accuracy: float
    interval: list[float]
    images: int
    classes: int
    seen: int  # How many of the images the run has trained or validated on.
    fingerprint: str


class Overlap(TypedDict):
    """Held-out images that have kin among the training images."""

    split: str
    what: str  # The end of a sentence about them.
    images: int
    rest_accuracy: float | None  # Of the split's independent images, if it was scored.


class Refit(TypedDict):
    """The run that this one repeats on all of the images, and that run's score."""

    run: str
    test_accuracy: float | None
    test_images: int


class Result(Inputs):
    format_version: int
    imported_from: NotRequired[str]  # The file's name. Such a run has numbers for classes.
    started_from: NotRequired[str]  # The run of `train.init_from`.
    refit_of: NotRequired[Refit]
    reused_from: NotRequired[str]  # The run of another suite that this is a copy of.
    other_tests: NotRequired[dict[str, OtherTest]]  # By the name that the key gives it.
    val_accuracy: float | None
    test_accuracy: float | None
    test_interval: list[float] | None
    test_balanced_accuracy: float | None
    test_images: int
    test_groups: NotRequired[int]  # Which the interval counts.
    overlaps: NotRequired[list[Overlap]]
    data_warnings: NotRequired[int]  # How many the run gave at its start.
    headline: NotRequired[Headline | None]
    # Only if the probe is the model: the validation accuracy of the tuned weights that it beat.
    beaten_val_accuracy: NotRequired[float]
    counted_seconds: NotRequired[float]  # Against `train.minutes`, if the clock sized the run.
    selected_epoch: int  # 0 is the head that a probe gave, before any tuning.
    temperature: float
    probe: ProbeComparison | None
    method: str
    recipe: str
    seed: int
    epochs: int
    learning_rate: float
    image_size: int
    blocks: NotRequired[int]  # Only if the model leaves the backbone's later ones out.
    trainable_parameters: int
    parameters_by_partition: dict[str, int]
    precision: str
    attention: NotRequired[str]
    devices: int
    resumed_from_step: int
    train_images_per_second: float | None
    seconds: float
    peak_memory_mb: int
    versions: dict[str, str]
    hardware: Hardware


def method_of(result: Result) -> str:
    """That of the model which the run kept."""
    return "linear" if "beaten_val_accuracy" in result else result["method"]


def first_blocks(result: Result) -> str:
    """To follow the backbone's name, if the model has only a part of it."""
    return f"'s first {result['blocks']} blocks" if "blocks" in result else ""


def accuracy_on(split: str, result: Result) -> float:
    """On `val` or `test`, of a run that has scored that split."""
    accuracy = result["val_accuracy"] if split == "val" else result["test_accuracy"]
    assert accuracy is not None
    return accuracy
