"""Writes a small JAX function of one image's arrays into an ONNX graph.

The function is traced on one image, and each value of the graph has a batch axis before the traced
ones. Whatever does not depend on the image becomes a constant.
"""

import itertools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import onnx
from jax.extend.core import Literal

from pib_jax.export.graph import Graph, Value

_SAME_IN_ONNX = {
    **{name: name.capitalize() for name in ("add", "sub", "mul", "div", "neg", "abs", "pow")},
    **{name: name.capitalize() for name in ("max", "min", "exp", "log", "sqrt", "tanh", "erf")},
    **{name: name.capitalize() for name in ("sin", "cos", "sign")},
    **{"gt": "Greater", "ge": "GreaterOrEqual", "lt": "Less", "le": "LessOrEqual", "eq": "Equal"},
    **{"logistic": "Sigmoid", "stop_gradient": "Identity", "copy": "Identity"},
}
_CALLS = ("jit", "custom_jvp_call", "custom_vjp_call")

Shape = tuple[int, ...]


class NoOnnxFormError(Exception):
    """Its text names the JAX operation."""


def per_image(
    graph: Graph, function: Callable[..., Any], values: Sequence[Value], shapes: Sequence[Shape]
) -> Value:
    """`function(*values)`. The shapes are one image's."""
    traced = jax.make_jaxpr(function)(*(np.zeros(shape, np.float32) for shape in shapes))
    (result,) = _write(graph, traced, values)
    return result if isinstance(result, Value) else graph.for_each_image(np.asarray(result))


def _write(graph: Graph, traced: Any, inputs: Sequence[Any]) -> list[Any]:
    """Each input and result is a value of the graph, or a constant array."""
    jaxpr = traced.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))

    def read(variables: Sequence[Any]) -> list[Any]:
        return [one.val if isinstance(one, Literal) else known[one] for one in variables]

    for equation in jaxpr.eqns:
        primitive, params, given = equation.primitive, equation.params, read(equation.invars)
        if primitive.name in _CALLS:
            results = _write(graph, params.get("jaxpr") or params["call_jaxpr"], given)
        elif not any(variable.aval.size for variable in equation.outvars):
            results = [None] * len(equation.outvars)
        elif not any(isinstance(one, Value) for one in given):
            results = jax.tree.leaves(primitive.bind(*given, **params))
        elif primitive.name == "split":
            ends = itertools.pairwise([0, *itertools.accumulate(params["sizes"])])
            results = [graph.cut(given[0], *span, params["axis"] + 1) for span in ends]
        else:
            results = [_operation(graph, equation, given)]
        for variable, result in zip(equation.outvars, results, strict=True):
            known[variable] = result if variable.aval.size else np.zeros(variable.aval.shape, "f")
    return read(jaxpr.outvars)


def _operation(graph: Graph, equation: Any, given: list[Any]) -> Value:
    name, params, x = equation.primitive.name, equation.params, given[0]
    shapes, shape = [one.aval.shape for one in equation.invars], equation.outvars[0].aval.shape
    if name in _SAME_IN_ONNX or name == "select_n":  # A scalar must not meet the batch's axis.
        given = [
            graph.reshape(one, 0, *[1] * len(shape)) if isinstance(one, Value) and not own else one
            for one, own in zip(given, shapes, strict=True)
        ]
    match name:
        case _ if name in _SAME_IN_ONNX:
            return graph.op(_SAME_IN_ONNX[name], *given)
        case "erfc":
            return graph.op("Sub", 1.0, graph.op("Erf", x))
        case "rsqrt":
            return graph.op("Reciprocal", graph.op("Sqrt", x))
        case "square" | "integer_pow":
            return graph.op("Pow", x, float(params.get("y", 2)))
        case "select_n" if len(given) == 3:
            chosen = graph.op("Cast", given[0], to=onnx.TensorProto.BOOL)
            return graph.op("Where", chosen, given[2], given[1])
        case "convert_element_type" if params["new_dtype"] == np.float32:
            return graph.op("Cast", x, to=onnx.TensorProto.FLOAT)
        case "reduce_sum":
            return graph.op("ReduceSum", x, _after_batch(params["axes"]), keepdims=0)
        case "reduce_max" | "reduce_min":
            kind, axes = f"Reduce{name[-3:].title()}", _after_batch(params["axes"])
            return graph.op(kind, x, axes=axes, keepdims=0)
        case "dot_general":
            return _product(graph, given, shapes, *params["dimension_numbers"])
        case "conv_general_dilated" if _is_plain_convolution(given, params):
            return _convolution(graph, x, given[1], shapes[0], shape, params)
    return _rearranged(graph, name, params, given, shapes[0], shape)


def _rearranged(
    graph: Graph, name: str, params: dict[str, Any], given: list[Any], old: Shape, new: Shape
) -> Value:
    x, axes = given[0], _after_batch(range(len(old)))
    constants = not any(isinstance(one, Value) for one in given[1:])
    match name:
        case "reshape" | "squeeze":
            return graph.reshape(x, 0, *new)
        case "broadcast_in_dim":
            sizes = dict(zip(params["broadcast_dimensions"], old, strict=True))
            ranked = graph.reshape(x, 0, *(sizes.get(axis, 1) for axis in range(len(new))))
            return graph.op("Expand", ranked, (1, *new))
        case "transpose":
            return graph.transpose(x, 0, *_after_batch(params["permutation"]))
        case "slice":
            ends = params["start_indices"], params["limit_indices"]
            return graph.op("Slice", x, *ends, axes, params["strides"] or [1] * len(old))
        case "dynamic_slice" if constants:
            starts = np.clip(given[1:], 0, np.subtract(old, new))
            return graph.op("Slice", x, starts, starts + new, axes)
        case "concatenate":
            parts = (one for one in given if isinstance(one, Value) or one.size)
            whole = (p if isinstance(p, Value) else graph.for_each_image(p) for p in parts)
            return graph.op("Concat", *whole, axis=params["dimension"] + 1)
        case "pad" if constants and not any(inner for *_, inner in params["padding_config"]):
            before, after, _ = zip(*params["padding_config"], strict=True)
            return graph.op("Pad", x, (0, *before, 0, *after), np.float32(given[1]))
    raise NoOnnxFormError(name)


def _after_batch(axes: Any) -> list[int]:
    return [int(axis) + 1 for axis in axes]


def _product(graph: Graph, given: list[Any], shapes: list[Shape], summed: Any, kept: Any) -> Value:
    (x, kernel), ranks = given, [len(shape) for shape in shapes]
    is_layer = not isinstance(kernel, Value) and ranks[1] == 2 and not kept[0]
    if is_layer and tuple(summed[0]) == (ranks[0] - 1,):
        return graph.op("MatMul", x, kernel.T if summed[1][0] else kernel)
    letters = iter(string.ascii_lowercase[1:])
    left, right = ([next(letters) for _ in range(rank)] for rank in ranks)
    for ours, theirs in zip([*summed[0], *kept[0]], [*summed[1], *kept[1]], strict=True):
        right[theirs] = left[ours]
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    inputs = (
        "a" * isinstance(one, Value) + "".join(axes)
        for one, axes in zip(given, (left, right), strict=True)
    )
    output = "".join(["a", *(left[axis] for axis in kept[0]), *free])
    return graph.op("Einsum", *given, equation=f"{','.join(inputs)}->{output}")


def _is_plain_convolution(given: list[Any], params: dict[str, Any]) -> bool:
    spread = {*params["lhs_dilation"], params["batch_group_count"]}
    return not isinstance(given[1], Value) and spread == {1}


def _convolution(
    graph: Graph, x: Value, kernel: Any, old: Shape, new: Shape, params: dict[str, Any]
) -> Value:
    inputs, weights, outputs = params["dimension_numbers"]
    x = graph.transpose(x, 0, *_after_batch(inputs))
    y = graph.op(
        "Conv",
        graph.reshape(x, -1, *(old[axis] for axis in inputs[1:])),
        np.transpose(kernel, weights),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    y = graph.reshape(y, -1, *(new[axis] for axis in outputs))
    return graph.transpose(y, 0, *_after_batch(np.argsort(outputs)))
