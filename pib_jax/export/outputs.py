"""The ONNX graph's outputs after the calibrated values. They follow `Predictor.judge`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pib_jax.evaluation import centres, foreign
from pib_jax.evaluation.inference import Predictor
from pib_jax.evaluation.operating_point import Positives
from pib_jax.export.graph import Graph, Value
from pib_jax.inputs import InputSpec
from pib_jax.store.thresholds import OperatingPoint


def add(graph: Graph, image: Value, chances: Value, features: Value, predictor: Predictor) -> None:
    dtype: Any
    shape: tuple[int, ...]
    point, detector = predictor.thresholds["operating_point"], predictor.detector
    if point or detector:
        contrast = _contrast(graph, image, predictor.engine.model.input)
        caught = graph.op("Less", contrast, predictor.least_contrast)
    if detector:
        distance = graph.op("Identity", _distance(graph, features, detector), name="distance")
        far = graph.op("Not", graph.op("LessOrEqual", distance, detector.limit))
        caught = graph.op("Or", far, caught, name="foreign")
    if point:
        label, dtype, shape = _label(graph, chances, caught, point, predictor.classes), np.int64, ()
    else:
        label, dtype, shape = predictor.target.write_answer(graph, chances)
    graph.output(graph.op("Identity", label, name=predictor.answers.outputs[1]), dtype, *shape)
    if detector:
        graph.output(caught, np.bool_)
        graph.output(distance, np.float32)


def _label(
    graph: Graph, chances: Value, caught: Value, point: OperatingPoint, classes: Sequence[str]
) -> Value:
    label = Positives.of(point, classes).label
    own = np.float32(np.arange(len(classes)) == label)
    others = graph.op("Mul", chances, 1 - own)
    rest = graph.op("ReduceSum", others, [1], keepdims=0)
    needed = graph.op("Mul", rest, math.exp(point["log_odds"]))
    rival = graph.op("ArgMax", graph.op("Sub", others, own), axis=1, keepdims=0)
    wins = graph.op("GreaterOrEqual", graph.take(chances, label), needed)
    usual = graph.op("Where", wins, label, rival)
    return graph.op("Where", caught, rival if point["all_but"] else label, usual)


def _distance(graph: Graph, features: Value, detector: foreign.Detector) -> Value:
    towards, offsets = centres.linear_part(detector.summary)
    rows = graph.op("LpNormalization", features, axis=1)
    along = graph.op("MatMul", rows, detector.summary.axes)
    along = graph.op("ReduceSumSquare", along, axes=[1], keepdims=0)
    own = graph.op("Sub", 0.5, graph.op("Mul", along, centres.DISCOUNT / 2))
    each = graph.op("Sub", offsets, graph.op("MatMul", rows, towards))
    return graph.op("Add", own, graph.op("ReduceMin", each, axes=[1], keepdims=0))


def _contrast(graph: Graph, image: Value, input: InputSpec) -> Value:
    step = foreign.contrast_step(input.shape[1])
    sampled = graph.op("Slice", image, [0, 0], input.shape[:2], [1, 2], [step, step])
    values = graph.transpose(graph.reshape(sampled, 0, -1, 3), 0, 2, 1)
    centred = graph.op("Sub", values, graph.op("ReduceMean", values, axes=[2]))
    spread = graph.op("Sqrt", graph.mean(graph.op("Mul", centred, centred), axis=2))
    return graph.op("ReduceMax", spread, axes=[1], keepdims=0)
