"""What `result.json` and `inputs.json` hold. Accuracies are in percent."""

from typing import Any, NotRequired, TypedDict

from pib_jax.store.headline import Headline
from pib_jax.store.thresholds import Rate

START_FILE = "start.safetensors"
PROBE_FILE, TUNED_FILE = "probe.safetensors", "tuned.safetensors"  # The second is a fold's.
PATCH_FILE = "patches.safetensors"  # Of `train.patch_probe`.
PARENT_FILE = "parent.safetensors"  # The head of `train.init_from`, if that run kept a probe.


class DataRecord(TypedDict):
    name: str
    variant: str
    official: bool
    fingerprint: str
    images: dict[str, int]  # By split.


class BackboneRecord(TypedDict):
    name: str
    licence: str
    fingerprint: str
    pixel_mean: list[float]
    pixel_std: list[float]


class ExtensionRecord(TypedDict):
    copy: str  # The file, from the run's folder.
    sha256: str


class Refit(TypedDict):
    """What a refit needs to know of the run that it repeats on all of the images."""

    run: str
    test_accuracy: float | None
    test_images: int
    headline: NotRequired[Headline]  # A refit of an earlier release did not store it.
    candidate: str  # That won there.
    images: dict[str, int]  # By split.
    c: NotRequired[float]  # The inverse L2 weight of the probe, if that won.


class Inputs(TypedDict):
    """What a run learns from. It is stored when the run starts."""

    target: str
    target_state: NotRequired[dict[str, Any]]  # A number's scale, or each label's threshold.
    classes: list[str]  # Or labels, or the number's name.
    data: DataRecord
    backbone: BackboneRecord
    extensions: NotRequired[dict[str, ExtensionRecord]]  # By the name that each one added.
    refit_of: NotRequired[Refit]


class RunInputs(Inputs):
    given: dict[str, Any]  # The keys that the user set.
    bundled: dict[str, dict[str, Any]]  # Those that came from one of our configs, by its name.


class ModelRecord(TypedDict):
    """The candidate that won."""

    candidate: str  # "probe", "start" or "tuned".
    file: str
    sha256: str | None  # Of its weights.


class ProbeComparison(TypedDict):
    """A linear probe on the untouched backbone, beside the model."""

    c: float | None  # The inverse weight of its L2 penalty.
    val_accuracy: float | None
    split: str  # That of the rest.
    accuracy: float | None
    balanced_accuracy: float | None
    score: float | None  # As the headline has it. So do the rest count the images.
    only_tuned_right: int
    only_probe_right: int
    unit: str | None  # Of those two: "images" or "groups". None if they are not what was tested.
    p_value: float  # McNemar's exact test; or without classes, that of the gap in `score`.
    balanced_p_value: NotRequired[float]  # Of the gap in balanced accuracy, if that leads.


class Hardware(TypedDict):
    platform: str
    device: str
    hosts: int
    cpu_cores: int | None


class OtherTest(TypedDict):
    """A score on one of `data.other_tests`, where the model chooses among that set's classes."""

    headline: Headline
    accuracy: float | None  # On all of its images, as are the rest.
    interval: list[float]
    images: int
    classes: int
    seen: int  # How many of the images the run has trained or validated on.
    fingerprint: str


class Overlap(TypedDict):
    """Held-out images that have copies or group mates among those that the model knows."""

    split: str
    what: str  # The end of a sentence about them.
    images: int
    rest_accuracy: float | None  # Of the split's independent images, if it was scored.


class Result(Inputs):
    format_version: int
    model: ModelRecord
    digests: dict[str, str]  # SHA-256, by file.
    imported_from: NotRequired[str]  # The file's name. Such a run has numbers for classes.
    started_from: NotRequired[str]  # The run of `train.init_from`.
    reused_from: NotRequired[str]  # The run of another suite that this is a copy of.
    other_tests: NotRequired[dict[str, OtherTest]]  # By the name that the key gives it.
    folds: NotRequired[int]  # Of cross-validation, whose predictions then give the `val_` scores,
    headline: Headline  # and without a test split this and the `test_` scores.
    class_recall: NotRequired[dict[str, Rate]]  # On the headline's images.
    scores: NotRequired[dict[str, Any]]  # Likewise what `evaluate` gives, unless accuracy leads.
    val_score: float | None  # What selected this model. Higher is better, so an error is negative.
    val_accuracy: float | None
    test_accuracy: float | None
    test_interval: list[float] | None
    test_balanced_accuracy: float | None
    test_images: int
    test_groups: NotRequired[int]  # Which the interval counts.
    overlaps: NotRequired[list[Overlap]]
    data_warnings: NotRequired[int]  # How many the run gave at its start.
    grouping: NotRequired[str]  # A sentence: what was kept in one split, and why.
    # Only if the probe is the model: the validation accuracy of the tuned weights that it beat.
    beaten_val_accuracy: NotRequired[float]
    beaten_val_score: NotRequired[float]
    counted_seconds: NotRequired[float]  # Against `train.minutes`, if that sized the run.
    selected_epoch: int  # 0 unless the tuned candidate won.
    temperature: float
    probe: ProbeComparison | None
    method: str
    recipe: str
    seed: int
    epochs: int
    learning_rate: float
    image_size: int | str  # As `data.image_size`.
    patch_head: NotRequired[bool]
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
    return "linear" if result["model"]["candidate"] == "probe" else result["method"]


def first_blocks(result: Result) -> str:
    """To follow the backbone's name, if the model has only a part of it."""
    return f"'s first {result['blocks']} blocks" if "blocks" in result else ""


def val_score(result: Result) -> float:
    """Of a run that had validation images."""
    assert result["val_score"] is not None
    return result["val_score"]


def unscored_refit(result: Result) -> Refit | None:
    """Its source, if this is a refit without folds, which has no held-out image at all."""
    return None if "folds" in result else result.get("refit_of")
