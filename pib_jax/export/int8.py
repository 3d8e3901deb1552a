"""The int8 form of an ONNX model, and its check against the float one."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from tqdm import tqdm

from pib_jax.data.dataset import Dataset, Source, Subset
from pib_jax.data.folds import pooled
from pib_jax.errors import RunError
from pib_jax.evaluation.operating_point import Positives
from pib_jax.export.onnx_model import INPUT, LOGITS
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.quiet import muted

_MOST_IMAGES = 1000
_EXCUSED = 2  # Images. Any rounding moves a few that lie on a boundary, whatever share they are.


class Sample(NamedTuple):
    source: Source
    held_out: bool  # A refit or a cross-validated run may have no such images of its own.


def sample(run: TrainedRun, dataset: Dataset) -> Sample:
    """The images that did not train the model, evenly thinned."""
    everything = pooled(dataset)
    contents, source = everything.contents["train"], everything.splits["train"]
    barred = run.folder.images.seen()
    if run.has_split_of(dataset):
        splits = {run.settings["data.train_split"], *["test"] * (not run.settings["train.test"])}
        barred = np.concatenate([dataset.contents[s] for s in splits & dataset.contents.keys()])
    rows = np.flatnonzero(fresh := ~np.isin(contents, barred))
    rows = rows if fresh.any() else np.arange(len(dataset.splits.get("train", source)))
    thinned = np.linspace(0, len(rows) - 1, min(len(rows), _MOST_IMAGES)).astype(int)
    return Sample(Subset(source, rows[thinned]), bool(fresh.any()))


def write(exact: Path, small: Path) -> None:
    """The blocks' matrices become integers. The patch embedding, the head and the mark do not.

    Seven bits keep the sums from saturating on a processor without VNNI, and cost little.
    """
    from onnxruntime.quantization import QuantType, quantize_dynamic

    model = onnx.load(exact)
    constants = {one.name for one in model.graph.initializer}
    nodes = itertools.takewhile(lambda n: LOGITS not in n.output, model.graph.node)
    products = [n.name for n in nodes if n.op_type == "MatMul" and n.input[1] in constants]
    with muted("root"):
        quantize_dynamic(
            model,
            small,
            op_types_to_quantize=["MatMul"],
            per_channel=True,
            reduce_range=True,
            weight_type=QuantType.QInt8,
            nodes_to_quantize=products[1:-1],
        )


def check(
    run: TrainedRun, exact: Path, small: Path, images: Sample, tolerance: float
) -> dict[str, Any]:
    """Refuses if over `tolerance` percent of the answers change. Returns the figures."""
    target, (before, after) = run.predictor.target, _answers(run, images.source, exact, small)
    point, both = run.predictor.thresholds["operating_point"], (before, after)
    labels, (values, answer) = target.truths(images.source), run.predictor.answers.outputs
    # Whether each image's answer has changed, by kind of answer.
    changes = {"labels": target.changed(before[answer], after[answer])}
    measures = {"accuracy": [one[answer] == labels for one in both]} if target.has_classes else {}
    if point:
        changes["likeliest_classes"] = np.not_equal(*(o[values].argmax(1) for o in both))
        caught = Positives.of(point, run.classes)
        if (wanted := caught.among(labels)).any():  # They may be too few to show among all.
            was, now = measures["recall"] = [caught.among(one[answer])[wanted] for one in both]
            changes["catches"] = was & ~now
    if "foreign" in before:
        changes["foreign_marks"] = before["foreign"] != after["foreign"]
        measures["not_foreign"] = [~one["foreign"] for one in both]
    figures: dict[str, Any] = {"images": len(labels), "held_out": images.held_out}
    for name, changed in changes.items():
        figures[f"changed_{name}"] = count = int(changed.sum())
        if count > max(tolerance * len(changed) / 100, _EXCUSED * (tolerance > 0)):
            raise RunError(
                f"In int8, {count:,} of {len(changed):,} {name.replace('_', ' ')} change, so "
                f"nothing was exported. Use --formats=onnx, or allow more than {tolerance:g}% "
                "with --int8_tolerance."
            )
    for name, (was, now) in measures.items():
        figures[name] = {"float": 100 * float(was.mean()), "int8": 100 * float(now.mean())}
    if target.measure != "accuracy":
        exactly, rounded = (
            target.score(target.logits_of(one[values]), labels).value for one in both
        )
        figures[target.measure] = {"float": exactly, "int8": rounded}
    return figures


def _answers(run: TrainedRun, source: Source, *files: Path) -> Iterator[dict[str, np.ndarray]]:
    """One image at a time: in int8, the images of a batch share their rounding."""
    names = [*run.predictor.answers.outputs, *["foreign"] * bool(run.predictor.detector)]
    for file in files:
        session, rows = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"]), []
        for index in tqdm(range(len(source)), file.name, unit="image", leave=False, disable=None):
            pixels = run.loading.transform.evaluate(source[index][0])
            rows.append(session.run(names, {INPUT: pixels[None]}))
        yield dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
