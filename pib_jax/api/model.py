"""The model that `fit` and `load` return."""

import copy
import dataclasses
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from pib_jax.analysis import suggest
from pib_jax.analysis.suggest import Suggestion
from pib_jax.api.runs import trained
from pib_jax.config.build import flatten
from pib_jax.config.values import Key
from pib_jax.data.dataset import Dataset, Listing
from pib_jax.data.given import (
    Images,
    PathLike,
    each_image,
    given_path,
    source_or_listing,
)
from pib_jax.data.readers.arrays import label_name
from pib_jax.data.readers.text import class_number
from pib_jax.engine.forks import refuse_fork
from pib_jax.errors import UserError, unknown_choice
from pib_jax.evaluation import by_group
from pib_jax.evaluation.explanation import Explanation
from pib_jax.evaluation.inference import Classified, path_of, refuse_unreadable
from pib_jax.evaluation.summary import summarise
from pib_jax.export.request import INT8_TOLERANCE, check_request
from pib_jax.models.kernels import REFERENCE
from pib_jax.pipeline.parents import copied_if_whole
from pib_jax.pipeline.restore import TrainedRun, restore
from pib_jax.pipeline.scoring import evaluate
from pib_jax.pipeline.threshold_request import ThresholdRequest
from pib_jax.pipeline.thresholds import set_thresholds
from pib_jax.store.run_folder import RunFolder
from pib_jax.structs import Output, Tree
from pib_jax.targets.answers import Verdict

logger = logging.getLogger(__name__)


class Prediction(NamedTuple):
    path: str | None  # None for an image in memory.
    label: Any  # A name, or a list of names.
    confidence: float
    foreign: bool | None  # This and the next are None if the run has no limit for foreign images.
    distance: float | None
    probabilities: dict[str, float]


class Estimate(NamedTuple):
    """The same, of a number."""

    path: str | None
    label: float
    confidence: float  # That the interval holds the true number.
    foreign: bool | None
    distance: float | None
    interval: tuple[float, float] | None  # None if the run held out too few images.


class GroupPrediction(NamedTuple):
    group: Any
    label: Any
    confidence: float
    images: int
    foreign: bool | None
    probabilities: dict[str, float]


class GroupEstimate(NamedTuple):
    group: Any
    label: float
    confidence: float
    images: int
    foreign: bool | None
    interval: tuple[float, float] | None


class Model:
    """A finished run. Get one from `pib_jax.fit` or `pib_jax.load`."""

    def __init__(self, run: TrainedRun, given: Listing | None = None) -> None:
        self._run = dataclasses.replace(run, given=given)
        self._keep_alive: object = None  # A temporary folder that holds the run.
        self._warned = False

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the classes or labels, or of the number."""
        return self._run.classes

    @property
    def workdir(self) -> Path:
        """The run's folder."""
        return self._run.folder.path

    @property
    def result(self) -> dict[str, Any]:
        """The run's `result.json`."""
        return dict(self._run.folder.result())

    def __repr__(self) -> str:
        return summarise(self._run.result, self.workdir)

    def predict(self, images: Images) -> list[Any]:
        """For each image a name, a list of names or a number, at any operating point."""
        answers = self._run.predictor.answers
        return [answers.label(row.label) for row in self._classify(images)]

    def classify(self, images: Images) -> list[Prediction | Estimate]:
        """A named tuple for each image, which `pandas.DataFrame` takes as it is.

        It has `path` (None for an image in memory), `label`, `confidence`, `foreign`, `distance`,
        and `probabilities` by class. A number has its 90% `interval` in place of the probabilities.
        """
        each, kind = each_image(images), Prediction if self._has_probabilities else Estimate
        self._say_what_it_lacks()
        return [
            kind(path=path_of(each[row.number]), distance=row.distance, **self._fields(row))
            for row in self._run.predictor.classify(each, refuse_unreadable)
        ]

    def classify_groups(
        self, images: Images, group: str | Sequence[Any]
    ) -> list[GroupPrediction | GroupEstimate]:
        """One verdict for each group. `group` is a pattern on the paths, or each image's group.

        A verdict has `group`, `label`, `confidence`, `images`, `foreign`, and `probabilities` or
        `interval`.
        """
        given = [images] if isinstance(images, str | os.PathLike) else images
        each, predictor = each_image(given), self._run.predictor
        if isinstance(group, str):
            if not all(paths := [path_of(image) or "" for image in each]):
                raise UserError("A pattern needs paths. Give a list, with each image's group.")
            tops = given if isinstance(given, list | tuple) else ()
            group = by_group.of_files(group, [*map(given_path, tops)], [*map(Path, paths)])
        elif len(group) != len(each):
            raise UserError(f"There are {len(each)} images and {len(group)} groups. Give one each.")
        names = [*group]
        if any(name is None or name != name or name == "" for name in names):
            raise UserError("An image has no group. Give each one, if only a group of its own.")
        self._say_what_it_lacks()
        kind = GroupPrediction if self._has_probabilities else GroupEstimate
        found = predictor.combine(predictor.classify(each, refuse_unreadable), names)
        return [kind(group=name, images=size, **self._fields(one)) for name, size, one in found]

    def explain(
        self,
        images: Images,
        label: str | int | None = None,
        *,
        nearest: int = 3,
        output: PathLike | None = None,
    ) -> list[Explanation]:
        """For each image, a heat map for its own label or this one, and its nearest neighbours.

        An explanation has `path`, `label`, `confidence` and `foreign`; the class that is
        `explained` and its `probability`; the model's `pixels`; `heat`, as float32 `[height,
        width]` from 0 to 1; and `nearest`, whose items have `path`, `label` and `distance`. Its
        `picture()` is a PIL image. `output` names a folder for the files of `pib explain`.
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

    def suggest(
        self, images: Images, count: int = 50, *, output: PathLike | None = None
    ) -> list[Suggestion]:
        """The images whose labels would teach most, the best first.

        Each has its `number` among those given, its `path`, the model's `guesses` and `why`.
        `output` names a folder for the files of `pib suggest`.
        """
        each, folder = each_image(images), None if output is None else given_path(output)
        count = suggest.check_request(count, folder, each)
        found = suggest.suggest(self._run, each, count, refuse_unreadable)
        if folder:
            logger.info("%s", suggest.write(self._run, found, folder))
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
        force: bool = False,
        at: float | None = None,
        miss_cost: float | None = None,
        alarm_cost: float | None = None,
        calibration: PathLike | None = None,
        group: str | None = None,
    ) -> dict[str, Any]:
        """Sets and stores the thresholds, as `pib threshold` does with these flags.

        It returns a dict with the `foreign` limit, the `operating_point`, any `group_point`, and
        the tables of recall against false alarms as `trades`. Without arguments, it changes
        nothing.
        """
        place = None if calibration is None else str(given_path(calibration))
        others = at, miss_cost, alarm_cost, place, group
        request = ThresholdRequest(recall, of, all_but, confidence, foreign, clear, force, *others)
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
        """Compares this model with a later one, and returns what `pib compare --json` prints."""
        from pib_jax.analysis import compare_page
        from pib_jax.analysis.comparing import compare
        from pib_jax.analysis.pairing import pair

        if output is not None:
            compare_page.check_output(given_path(output))
        other = later._run if isinstance(later, Model) else restore(given_path(later).absolute())
        both = pair(self._run, other, *source_or_listing(data, labels))
        return compare(both, None if output is None else given_path(output))[0]

    def refit(self, workdir: PathLike, *, cross_validate: int | None = None) -> "Model":
        """Repeats this run on all of its images, as `pib refit` does, and returns the new model."""
        backbone = self._run.settings["model.backbone"]
        place = RunFolder(given_path(workdir).absolute())
        if cross_validate is None and copied_if_whole(self._run.folder, place):
            return Model(restore(place.path, {"model.backbone": backbone}), self._run.given)
        given = {"train.refit_of": str(self.workdir), "model.backbone": backbone}
        given |= flatten({"data.cross_validate": cross_validate})
        return Model(trained(given, workdir, self._run.given), self._run.given)

    def predict_proba(self, images: Images) -> np.ndarray:
        """Calibrated probabilities, float32 `[images, classes]`, in the order of `classes`."""
        if not self._has_probabilities:
            raise UserError("This model gives numbers. `classify` has each one's interval.")
        rows = [row.probabilities for row in self._classify(images)]
        return np.array(rows, np.float32).reshape(len(rows), len(self.classes))

    def embed(self, images: Images) -> np.ndarray:
        """The features that the head reads, float32 `[images, width]`."""
        rows = [row.features for row in self._classify(images)]
        return np.array(rows, np.float32).reshape(len(rows), self._run.engine.model.feature_width)

    @property
    def variables(self) -> Tree:
        """In NumPy: the backbone's `params`, the `head`, and any `prompts` and `peft` weights."""
        model, backbone = self._run.engine.model, self._run.engine.backbone
        params = backbone.params_for(model.input)
        variables = model.variables(params, self._run.trainable)
        return jax.tree.map(np.array, variables | {"head": self._run.trainable["head"]})

    def apply(self, variables: Tree, pixels: Any, rng_keys: Any = None) -> Output:
        """A pure float32 function, for any JAX transformation. The logits are not calibrated.

        It returns `logits`, `features` and `layers`.

        Args:
            variables: As `Model.variables` gives them.
            pixels: `[images, height, width, 3]` from 0 to 255, as `preprocess` gives them.
            rng_keys: A random key for each image, to switch on the noise of training.
        """
        refuse_fork()
        model = self._run.engine.model.using(REFERENCE)
        tuning = dataclasses.replace(model.tuning, prompt_transform=None)
        plain = dataclasses.replace(model, tuning=tuning)
        return plain.apply(variables["params"], variables, pixels, rng_keys)

    def preprocess(self, images: Images) -> np.ndarray:
        """The images as the model sees them, uint8 `[images, height, width, 3]`."""
        return np.stack(list(map(self._run.loading.transform.read, each_image(images))))

    def evaluate(
        self,
        data: PathLike | Images | None = None,
        labels: Sequence[Any] | np.ndarray | None = None,
        *,
        split: str = "test",
        report: PathLike | None = None,
        present_classes: bool = False,
        group: str | None = None,
        regions: PathLike | None = None,
    ) -> dict[str, Any]:
        """Scores a split of the run's own data, the data at a path, or images with labels.

        It returns a dict with the `headline`, and these scores on all of the images:

        - Classes: `accuracy`, `interval`, `balanced_accuracy`, `recall` by class,
          `calibration_error`, `loss`, `images` and `groups`. Accuracies are in percent.
        - Grades: the same, and `quadratic_kappa`, `kappa_interval`, `mean_absolute_error` and
          `within_one`.
        - Several labels: `mean_average_precision`, `interval`, `f1`, `f1_interval`, `exact`, and
          each label's own under `labels`.
        - A number: `mean_absolute_error`, `interval`, `r2`, `r2_interval`, `coverage` and `width`.

        Where the run has them, `foreign` is the share that is marked, `operating_point` the
        threshold's cost, and `by_group` the score of one verdict for each group. The keywords are
        the flags of `pib evaluate`.
        """
        page = None if report is None else given_path(report)
        dataset = self._run.dataset_to_score(*source_or_listing(data, labels), split)
        marked = None if regions is None else str(given_path(regions))
        return evaluate(self._run, dataset, split, page, present_classes, group, marked)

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

        The format `onnx_int8` may change `int8_tolerance` percent of the answers on held-out
        images, or on `data`.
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

    @property
    def _has_probabilities(self) -> bool:
        return self._run.predictor.answers.has_probabilities

    def _fields(self, one: Classified | Verdict) -> dict[str, Any]:
        answers, values = self._run.predictor.answers, one.probabilities
        said = {"label": answers.label(one.label), "foreign": one.foreign}
        return (
            said | {"confidence": answers.confidence(values, one.label)} | answers.details(values)
        )

    def _in_memory(self) -> Dataset | None:
        return self._run.dataset() if self._run.given else None

    def _say_what_it_lacks(self) -> None:
        if not self._warned and (lack := self._run.lacks()):
            self._warned = True
            logger.warning("%s", lack)

    def _classify(self, images: Images) -> Iterable[Classified]:
        return self._run.predictor.classify(each_image(images), refuse_unreadable)
