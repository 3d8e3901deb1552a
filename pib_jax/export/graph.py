"""A thin layer over the `onnx` package's builder, in which a NumPy array becomes a constant."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from pib_jax.models.kernels.rowwise import QUICK_GELU_SLOPE
from pib_jax.structs import Tree

OPSET, _IR_VERSION = 17, 8  # The first with LayerNormalization; onnxruntime has it from 1.13.

Value: TypeAlias = str
"""The name of a tensor in the graph."""


class Graph:
    def __init__(self, image: Value) -> None:
        """`image` names its one input."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []
        self._image = image
        self.pixels = self.op("Cast", image, to=onnx.TensorProto.FLOAT)  # TensorRT reads no uint8.
        self.count_rows(self.pixels)

    def count_rows(self, x: Value) -> None:
        """`for_each_image` will give as many rows as this has."""
        self._batch = self.op("Shape", x, end=1)

    def op(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> Value:
        names = [one if isinstance(one, str) else self._constant(one) for one in inputs]
        name = name or f"{kind.lower()}_{len(self._nodes)}"
        self._nodes.append(onnx.helper.make_node(kind, names, [name], f"{name}_node", **attributes))
        return name

    def reshape(self, x: Value, *shape: int) -> Value:
        """A 0 keeps that axis as it is, which is how the batch size stays free."""
        return self.op("Reshape", x, shape)

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, perm=order)

    def take(self, x: Value, indices: Any, axis: int = 1) -> Value:
        return self.op("Gather", x, indices, axis=axis)

    def cut(self, x: Value, start: int, stop: int, axis: int = 1) -> Value:
        return self.op("Slice", x, [start], [stop], [axis])

    def mean(self, x: Value, axis: int = 1) -> Value:
        return self.op("ReduceMean", x, axes=[axis], keepdims=0)

    def for_each_image(self, constant: np.ndarray) -> Value:
        """With an axis for the batch before it."""
        shape = self.op("Concat", self._batch, np.array(constant.shape, int), axis=0)
        return self.op("Expand", constant, shape)

    def dense(self, x: Value, layer: Tree) -> Value:
        y = self.op("MatMul", x, layer["kernel"])
        return self.op("Add", y, layer["bias"]) if "bias" in layer else y

    def norm(self, x: Value, layer: Tree, eps: float) -> Value:
        return self.op("LayerNormalization", x, layer["scale"], layer["bias"], epsilon=eps)

    def activate(self, x: Value, form: str) -> Value:
        """Spelt out in the order that runtimes recognise and fuse."""
        if form in ("silu", "quick_gelu"):
            inner = x if form == "silu" else self.op("Mul", x, QUICK_GELU_SLOPE)
            return self.op("Mul", x, self.op("Sigmoid", inner))
        if form == "exact":
            gate = self.op("Erf", self.op("Div", x, 2**0.5))
        else:
            inner = self.op("Add", x, self.op("Mul", self.op("Pow", x, 3.0), 0.044715))
            gate = self.op("Tanh", self.op("Mul", inner, (2 / np.pi) ** 0.5))
        return self.op("Mul", self.op("Mul", x, self.op("Add", gate, 1.0)), 0.5)

    def output(self, x: Value, dtype: Any, *shape: int) -> None:
        """Makes a named value the next output. Its shape is given without the batch."""
        self._outputs.append(_declare(x, dtype, shape))

    def model(self, shape: Sequence[int], **fields: Any) -> onnx.ModelProto:
        """Its input is a batch of uint8 images of this shape."""
        ends = [_declare(self._image, np.uint8, shape)], self._outputs
        graph = onnx.helper.make_graph(self._nodes, "classifier", *ends, self._constants)
        opsets = [onnx.helper.make_opsetid("", OPSET)]
        return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, **fields)

    def _constant(self, value: Any) -> Value:
        array, name = np.asarray(value), f"constant_{len(self._constants)}"
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32, copy=False)
        self._constants.append(onnx.numpy_helper.from_array(array, name))
        return name


def _declare(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *shape])
