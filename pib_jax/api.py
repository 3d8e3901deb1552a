"""pib_jax from Python: `fit`, `load`, and the model that both return."""

import copy
import dataclasses
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import flax.linen as nn
import jax
import numpy as np

from pib_jax.config.build import flatten, full_name
from pib_jax.config.files import Command
from pib_jax.config.presets import Settings
from pib_jax.config.values import Key
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.given import each_image, given_path, require_paths, source_or_listing
from pib_jax.data.images import ImageLike
from pib_jax.data.readers.arrays import IN_MEMORY, label_name, same_groups, source_name
from pib_jax.data.readers.text import class_number
from pib_jax.data.reading import NONE
from pib_jax.engine import gpus
from pib_jax.engine.devices import Devices
from pib_jax.engine.forks import refuse_fork
from pib_jax.errors import UserError, unknown_choice
from pib_jax.evaluation.explanation import Explanation
from pib_jax.evaluation.inference import Classified, path_of, refuse_unreadable
from pib_jax.evaluation.summary import summarise
from pib_jax.export.request import INT8_TOLERANCE, check_request
from pib_jax.models.backbone import load_backbone
from pib_jax.pipeline.model import build_engine
from pib_jax.pipeline.request import finished_result, open_request, run_config
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.pipeline.run import train
from pib_jax.pipeline.thresholds import ThresholdRequest, set_thresholds
from pib_jax.store.run_folder import RunFolder
from pib_jax.store.tracking import Callback
from pib_jax.structs import Output, Tree
from pib_jax.train.initial import prompt_rng, random_prompts

logger = logging.getLogger(__name__)


PathLike: TypeAlias = str | os.PathLike[str]
Images: TypeAlias = ImageLike | Iterable[ImageLike]
"""A path, a folder, a file's bytes, a PIL image or a uint8 array; a list of those; or a batch."""


class Prediction(NamedTuple):
    path: str | None  # None for an image in memory.
    label: str
    confidence: float
    foreign: bool | None  # This and the next are None if the run has no limit for foreign images.
    distance: float | None
    probabilities: dict[str, float]


class Model:
    """A finished run. Get one from `pib_jax.fit` or `pib_jax.load`."""

    def __init__(self, run: TrainedRun, given: Listing | None = None) -> None:
        self._run = dataclasses.replace(run, given=given)
        self._keep_alive: object = None  # A temporary folder that holds the run.
        self._warned = False

    @property
    def classes(self) -> tuple[str, ...]:
        return self._run.classes

    @property
    def workdir(self) -> Path:
        return self._run.folder.path

    @property
    def result(self) -> dict[str, Any]:
        """The run's `result.json`."""
        return dict(self._run.folder.result())

    def __repr__(self) -> str:
        return summarise(self._run.result, self.workdir)

    def predict(self, images: Images) -> list[str]:
        """A class name for each image. A folder gives its images in the order of their paths."""
        return [self.classes[row.label] for row in self._classify(images)]

    def classify(self, images: Images) -> list[Prediction]:
        """For each image, its path, label and confidence, and whether it is foreign."""
        each, classes = each_image(images), self.classes
        self._say_what_it_lacks()
        return [
            Prediction(
                path=path_of(each[row.number]),
                label=classes[row.label],
                confidence=float(row.probabilities[row.label]),
                foreign=row.foreign,
                distance=row.distance,
                probabilities=dict(zip(classes, row.probabilities.tolist(), strict=True)),
            )
            for row in self._run.predictor.classify(each, refuse_unreadable)
        ]

    def explain(
        self,
        images: Images,
        label: str | int | None = None,
        *,
        nearest: int = 3,
        output: PathLike | None = None,
    ) -> list[Explanation]:
        """For each image, a heat map for its own label or this one, and its nearest neighbours.

        `output` names a folder for the files of `pib explain`.
        """
        from pib_jax.analysis import explain

        refuse_fork()
        each, folder = each_image(images), None if output is None else given_path(output)
        labels = (
            None
            if label is None
            else [class_number(label_name(0, label), self.classes)] * len(each)
        )
        nearest = Key(0, "", least=0, most=explain.MOST_NEAREST).check("nearest", nearest)
        explain.check_request(folder, len(each))
        self._say_what_it_lacks()
        found = self._run.predictor.explain(each, refuse_unreadable, labels, nearest)
        if folder:
            explain.write(self._run, found, folder)
        return found

    def threshold(
        self,
        recall: float | None = None,
        *,
        of: str | int | None = None,
        all_but: str | int | None = None,
        confidence: float = 0.9,
        foreign: float | None = None,
        clear: bool = False,
    ) -> dict[str, Any]:
        """Sets and stores the thresholds, as `pib threshold` does, and returns them."""
        request = ThresholdRequest(recall, of, all_but, confidence, foreign, clear)
        if request.recall or request.foreign or clear:
            self._run = set_thresholds(self._run, request)
        return copy.deepcopy(dict(self._run.predictor.thresholds))

    def compare(
        self,
        later: "Model | PathLike",
        data: PathLike | Images | None = None,
        labels: Sequence[Any] | np.ndarray | None = None,
        *,
        output: PathLike | None = None,
    ) -> dict[str, Any]:
        """Scores this model and a later one on the images that neither has learnt from."""
        from pib_jax.analysis import compare_page
        from pib_jax.analysis.compare import compare

        if output is not None:
            compare_page.check_output(given_path(output))
        other = later if isinstance(later, Model) else load(later)
        comparison = compare(self._run, other._run, *source_or_listing(data, labels))
        record = comparison.record()
        if output is not None:
            compare_page.write(comparison, record, given_path(output))
        return record

    def refit(self, workdir: PathLike) -> "Model":
        """Repeats this run on all of its images, and keeps its calibration and thresholds."""
        backbone = self._run.settings["model.backbone"]
        given = {"train.refit_of": str(self.workdir), "model.backbone": backbone}
        return _trained(given, workdir, self._run.given, None)

    def predict_proba(self, images: Images) -> np.ndarray:
        """Calibrated probabilities, [images, classes], in the order of `classes`."""
        rows = [row.probabilities for row in self._classify(images)]
        return np.array(rows, np.float32).reshape(len(rows), len(self.classes))

    def embed(self, images: Images) -> np.ndarray:
        """The features that the head reads, [images, width]."""
        rows = [row.features for row in self._classify(images)]
        width = len(self._run.trainable["head"]["kernel"])
        return np.array(rows, np.float32).reshape(len(rows), width)

    @property
    def variables(self) -> Tree:
        """In NumPy: the backbone's `params`, the `head`, and any `prompts` and `peft` weights."""
        model, backbone = self._run.engine.model, self._run.engine.backbone
        params = backbone.params_for(model.input)
        variables = model.variables(params, self._run.trainable)
        return jax.tree.map(np.array, variables | {"head": self._run.trainable["head"]})

    def apply(self, variables: Tree, pixels: Any, rng_keys: Any = None) -> Output:
        """A pure float32 function, for `jax.jit` and `jax.grad`. The logits are not calibrated.

        Args:
            pixels: [images, size, size, 3] from 0 to 255, as `preprocess` gives them.
            rng_keys: A random key for each image, to switch on the noise of training.
        """
        refuse_fork()
        model = self._run.engine.model.in_float32()
        tuning = dataclasses.replace(model.tuning, prompt_transform=None)
        plain = dataclasses.replace(model, tuning=tuning)
        return plain.apply(variables["params"], variables, pixels, rng_keys)

    def preprocess(self, images: Images) -> np.ndarray:
        """The images as the model sees them: uint8 [images, size, size, 3]."""
        return np.stack(list(map(self._run.loading.transform.read, each_image(images))))

    def evaluate(
        self,
        data: PathLike | Images | None = None,
        labels: Sequence[Any] | np.ndarray | None = None,
        *,
        split: str = "test",
        report: PathLike | None = None,
        present_classes: bool = False,
    ) -> dict[str, Any]:
        """`accuracy`, its `interval`, `balanced_accuracy`, `recall` by class, and more.

        Scores the run's own data, the data at a path, or images with their labels. `report`
        names an HTML page to write. With `present_classes`, the model chooses only among the
        classes that the images have.
        """
        page = None if report is None else given_path(report)
        dataset = self._run.dataset(*source_or_listing(data, labels))
        return self._run.evaluate(dataset, split, page, present_classes)

    def diagnose(self, output: PathLike, *others: "Model | PathLike", **options: Any) -> Path:
        """Writes the diagnostics of this run and any others, and returns the report's path.

        `options` are those of `pib diagnose`: `images`, `robustness_images`, `split` and so on.
        """
        from pib_jax.analysis.diagnose import diagnose
        from pib_jax.analysis.options import Options
        from pib_jax.analysis.subjects import from_runs

        known = [field.name for field in dataclasses.fields(Options)]
        for name in options.keys() - known:
            raise unknown_choice("option", name, known)
        options = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        paths = [o.workdir if isinstance(o, Model) else given_path(o) for o in (self, *others)]
        moved = {"backbone": self._run.settings["model.backbone"]} if not others else {}
        return diagnose(
            from_runs(paths), given_path(output), Options(**moved | options), self._in_memory()
        )

    def export(
        self,
        output: PathLike,
        formats: Sequence[str] = ("onnx", "stablehlo"),
        *,
        data: PathLike | None = None,
        int8_tolerance: float = INT8_TOLERANCE,
    ) -> Path:
        """Writes the model for serving without pib_jax, and returns the folder.

        The format `onnx_int8` may lose `int8_tolerance` points on held-out images, or on `data`.
        """
        from pib_jax.export.bundle import export

        refuse_fork()
        formats = [formats] if isinstance(formats, str) else formats
        check_request(given_path(output), formats, data)
        export(
            self._run,
            given_path(output),
            formats,
            None if data is None else os.fspath(data),
            int8_tolerance,
        )
        return given_path(output)

    def _in_memory(self) -> Dataset | None:
        return self._run.dataset() if self._run.given else None

    def _say_what_it_lacks(self) -> None:
        if not self._warned and (lack := self._run.lacks()):
            self._warned = True
            logger.warning("%s", lack)

    def _classify(self, images: Images) -> Iterable[Classified]:
        return self._run.predictor.classify(each_image(images), refuse_unreadable)


def fit(
    data: PathLike | Images | tuple[Images, Sequence[Any]],
    labels: Sequence[Any] | np.ndarray | None = None,
    *,
    groups: Sequence[Any] | np.ndarray | None = None,
    workdir: PathLike | None = None,
    callback: Callback | None = None,
    **settings: Any,
) -> Model:
    """Trains a model, as `pib --config=folder:DATA` does. The same call again resumes it.

    Args:
        data: Anything that `data.source` takes; or images, with their `labels`.
        labels: A name or number for each image.
        groups: A value for each image, such as its patient. Images that share one stay in one
            split. The setting `group` takes these too, or a column's name or a pattern.
        workdir: By default a folder under `runs/`, named for the data and the settings.
        callback: Is called after each epoch with its row of `metrics.jsonl`.
        settings: Config keys, by the end of their name (`epochs=5`) or in full, as
            `train={"epochs": 5}`.
    """
    if groups is not None and settings.get("group") is not None:
        raise UserError("`group` and `groups` mean the same. Give one of them.")
    groups = settings.pop("group", None) if groups is None else groups
    if isinstance(groups, str | os.PathLike):
        groups, settings["group"] = None, groups
    source, listing = source_or_listing(data, labels, groups)
    if listing is not None:
        source = source_name(listing)
    given = {full_name(name): value for name, value in flatten(settings).items()}
    if listing is not None and given.get("data.group") not in (None, "", NONE):
        require_paths(listing)
    given = {"recipe": "tuned", **given, "data.source": source or ""}
    return _trained(given, workdir, listing, callback)


def _trained(
    given: Settings, workdir: PathLike | None, listing: Listing | None, callback: Callback | None
) -> Model:
    request = open_request(Command(given), None if workdir is None else given_path(workdir))
    if listing is not None and request.moved:
        before = request.folder.settings()["data.source"]
        if before.startswith(IN_MEMORY) and not same_groups(before, request.config.data.source):
            raise request.folder.another_run("the groups of its images")
    # The model must survive a change of directory.
    request = dataclasses.replace(request, folder=RunFolder(request.folder.path.absolute()))
    if finished_result(request, listing):
        return Model(restore(request.folder.path), listing)
    gpus.require_if_asked()
    return Model(train(request, listing, callback), listing)


def load(run: PathLike, *, backbone: PathLike | None = None, precision: str | None = None) -> Model:
    """Opens a finished run. Models on the same backbone share one copy of its weights.

    Args:
        backbone: Where the run's backbone now lies, if it has moved.
        precision: `float32`, `bfloat16` or `auto`; by default the run's setting.
    """
    overrides = {"model.backbone": backbone, "train.precision": precision}
    return Model(restore(given_path(run).absolute(), flatten(overrides)))


class Pretrained(NamedTuple):
    """`module.apply(variables, normalise(pixels))` gives the features and each block's state."""

    module: nn.Module
    variables: Tree  # `params`, and any `prompts` and `peft` weights, in NumPy.
    normalise: Callable[[Any], Any]  # For pixels from 0 to 255.


def pretrained(backbone: PathLike, **settings: Any) -> Pretrained:
    """A pretrained Flax module with fresh prompts, for a training loop of your own.

    Args:
        backbone: A short name, a Hub id or a path.
        settings: Config keys, as for `fit`. Those that shape the model count, such as `method`,
            `image_size`, `prompt_length`, `precision` and `seed`. The recipe is `paper`.
    """
    given = {full_name(name): value for name, value in flatten(settings).items()}
    config = run_config(
        {**given, "model.backbone": os.fspath(backbone), "data.source": "demo/digits"}
    )
    if set(config.auto) - {"train.rate_scale.head"} or config.model.prompt_init == "patches":
        raise UserError("`pretrained` has no data to choose settings by or to draw patches from.")
    devices, loaded = Devices.choose(1), load_backbone(config.model.backbone, config.model.heads)
    loaded.require_faithful()
    loaded = loaded.first(config.model.blocks)
    model = build_engine(config, loaded, 2, devices).model
    trainable = model.init(config.seed)
    if slots := model.prompt_slots():
        prompts = random_prompts(model, slots, config.model.prompt_init, prompt_rng(config.seed))
        trainable = model.with_prompts(trainable, prompts, config.seed)
    trainable.pop("pretrained", None)
    params = loaded.params_for(model.input)
    variables = jax.tree.map(np.array, model.variables(params, trainable))
    return Pretrained(loaded.architecture.module(model.tuning), variables, model.normalise)
