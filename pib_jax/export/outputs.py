"""The ONNX graph's outputs after `probabilities`. They follow `evaluation/inference.py`."""

import math

import numpy as np
import onnx

from pib_jax.evaluation import foreign
from pib_jax.evaluation.inference import Predictor
from pib_jax.evaluation.operating_point import Positives
from pib_jax.export.graph import Graph, Value
from pib_jax.inputs import InputSpec

_FLOAT = onnx.TensorProto.FLOAT


def add(graph: Graph, image: Value, chances: Value, features: Value, predictor: Predictor) -> None:
    graph.output(graph.op("Identity", _label(graph, chances, predictor), name="label"), np.int64)
    if detector := predictor.detector:
        distance = graph.op("Identity", _distance(graph, features, detector), name="distance")
        far = graph.op("Not", graph.op("LessOrEqual", distance, detector.limit))
        contrast = _contrast(graph, image, predictor.engine.model.input)
        blank = graph.op("Less", contrast, detector.bank.least_contrast)
        graph.output(graph.op("Or", far, blank, name="foreign"), np.bool_)
        graph.output(distance, np.float32)


def _label(graph: Graph, chances: Value, predictor: Predictor) -> Value:
    if not (point := predictor.thresholds["operating_point"]):
        return graph.op("ArgMax", chances, axis=1, keepdims=0)
    label = Positives.of(point, predictor.classes).label
    own = np.float32(np.arange(len(predictor.classes)) == label)
    others = graph.op("Mul", chances, 1 - own)
    rest = graph.op("ReduceSum", others, [1], keepdims=0)
    needed = graph.op("Mul", rest, math.exp(point["log_odds"]))
    rival = graph.op("ArgMax", graph.op("Sub", others, own), axis=1, keepdims=0)
    wins = graph.op("GreaterOrEqual", graph.take(chances, label), needed)
    return graph.op("Where", wins, label, rival)


def _distance(graph: Graph, features: Value, detector: foreign.Detector) -> Value:
    bank = graph.op("Cast", detector.bank.features.T, to=_FLOAT)
    alike = graph.op("MatMul", graph.op("LpNormalization", features, axis=1), bank)
    nearest = graph.largest(alike, min(foreign.NEIGHBOURS, len(detector.bank.labels)))
    return graph.op("Sub", 1.0, graph.mean(nearest))


def _contrast(graph: Graph, image: Value, input: InputSpec) -> Value:
    step = foreign.contrast_step(input.shape[1])
    sampled = graph.op("Slice", image, [0, 0], input.shape[:2], [1, 2], [step, step])
    values = graph.transpose(graph.reshape(graph.op("Cast", sampled, to=_FLOAT), 0, -1, 3), 0, 2, 1)
    centred = graph.op("Sub", values, graph.op("ReduceMean", values, axes=[2]))
    spread = graph.op("Sqrt", graph.mean(graph.op("Mul", centred, centred), axis=2))
    return graph.op("ReduceMax", spread, axes=[1], keepdims=0)
