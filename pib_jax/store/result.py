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

    target: str  # As `data.target`.
    target_state: NotRequired[dict[str, Any]]  # A number's scale, or each label's threshold.
    classes: list[str]  # The names of the classes or labels, or of the number.
    data: DataRecord  # Its name, variant, fingerprint and images by split, and if it is official.
    backbone: BackboneRecord  # Its name, licence, fingerprint and pixel statistics.
    extensions: NotRequired[dict[str, ExtensionRecord]]  # Each one's copy and digest.
    refit_of: NotRequired[Refit]  # The run that this one repeats, and that run's test score.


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
    format_version: int  # Of this file.
    model: ModelRecord  # The `candidate` that won, the `file` of its weights, and their `sha256`.
    digests: dict[str, str]  # SHA-256, by file.
    imported_from: NotRequired[str]  # The file's name. Such a run has numbers for classes.
    started_from: NotRequired[str]  # The run of `train.init_from`.
    reused_from: NotRequired[str]  # The run of another suite that this is a copy of.
    other_tests: NotRequired[dict[str, OtherTest]]  # The scores on `data.other_tests`.
    folds: NotRequired[int]  # How many gave the `val_` scores, and without a test split all.
    headline: Headline  # The main score.
    class_recall: NotRequired[dict[str, Rate]]  # Each one's `percent`, `interval` and `images`.
    scores: NotRequired[dict[str, Any]]  # For other targets than classes, what `evaluate` gives.
    val_score: float | None  # What selected this model. Higher is better, so an error is negative.
    val_accuracy: float | None  # Plain accuracy on the whole validation split, leaks included.
    test_accuracy: float | None  # The same on the test split.
    test_interval: list[float] | None  # Wilson's 95% interval of that.
    test_balanced_accuracy: float | None  # The mean of the classes' recalls there.
    test_images: int  # The size of the test split.
    test_groups: NotRequired[int]  # The number of groups in it, which the interval counts.
    overlaps: NotRequired[list[Overlap]]  # Held-out images that are not new to the model.
    data_warnings: NotRequired[int]  # How many the run gave at its start.
    grouping: NotRequired[str]  # A sentence: what was kept in one split, and why.
    beaten_val_accuracy: NotRequired[float]  # If the probe won, the tuned model's `val_accuracy`.
    beaten_val_score: NotRequired[float]  # If the probe won, the tuned model's `val_score`.
    counted_seconds: NotRequired[float]  # The time that counts against `train.minutes`.
    selected_epoch: int  # The epoch that was kept; 0 unless the tuned candidate won.
    temperature: float  # It divides the logits, to calibrate the confidence.
    probe: ProbeComparison | None  # The linear probe's scores, and the paired test against it.
    method: str  # As the key.
    recipe: str  # As the key.
    seed: int  # As the key.
    epochs: int  # How many were trained.
    learning_rate: float  # As `train.learning_rate`.
    image_size: int | str  # The model's input: a side, or `HEIGHTxWIDTH`.
    patch_head: NotRequired[bool]  # Whether the head scores each patch.
    blocks: NotRequired[int]  # How many the model has, if it leaves some out.
    trainable_parameters: int  # With the head.
    parameters_by_partition: dict[str, int]  # The same for prompts, PEFT weights, head and gates.
    precision: str  # `bfloat16` or `float32`.
    attention: NotRequired[str]  # What ran: `cudnn`, `padded` (XLA's, in the GPU's form) or `xla`.
    devices: int  # How many took part.
    resumed_from_step: int  # 0 if the run was never interrupted.
    train_images_per_second: float | None  # The speed of training.
    seconds: float  # The wall time.
    peak_memory_mb: int  # The most memory in use.
    versions: dict[str, str]  # Of pib_jax and its libraries.
    hardware: Hardware  # The platform, device, hosts and cores.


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
