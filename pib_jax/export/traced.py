"""Writes a small JAX function of one token's channels into an ONNX graph.

The function is traced on a single row, and the graph runs it on all rows. So whatever does not
depend on the row becomes a constant, and an operation that reaches across rows is refused.
"""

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


class NoOnnxFormError(Exception):
    """Its text names the JAX operation."""


def on_rows(
    graph: Graph, function: Callable[..., Any], values: Sequence[Value], widths: Sequence[int]
) -> Value:
    """`function(*values)`, for values of these widths. It has the shape of the last of them."""
    traced = jax.make_jaxpr(function)(*(np.zeros((1, width), np.float32) for width in widths))
    rows = [graph.reshape(value, -1, width) for value, width in zip(values, widths, strict=True)]
    (result,) = _write(graph, traced, rows)
    return graph.op("Reshape", result, graph.op("Shape", values[-1]))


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
        elif any(isinstance(one, Value) for one in given):
            results = [_operation(graph, equation, given)]
        else:
            results = jax.tree.leaves(primitive.bind(*given, **params))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _operation(graph: Graph, equation: Any, given: list[Any]) -> Value:
    name, params, x = equation.primitive.name, equation.params, given[0]
    shape, rank = equation.outvars[0].aval.shape, equation.invars[0].aval.ndim
    match name:
        case _ if name in _SAME_IN_ONNX:
            return graph.op(_SAME_IN_ONNX[name], *given)
        case "erfc":
            return graph.op("Sub", 1.0, graph.op("Erf", x))
        case "rsqrt":
            return graph.op("Reciprocal", graph.op("Sqrt", x))
        case "square" | "integer_pow":
            return graph.op("Pow", x, float(params.get("y", 2)))
        case "select_n" if len(given) == 3 and isinstance(x, Value):
            return graph.op("Where", x, given[2], given[1])
        case "convert_element_type" if params["new_dtype"] == np.float32:
            return graph.op("Cast", x, to=onnx.TensorProto.FLOAT)
        case "reshape" if shape[:1] == (1,):
            return graph.reshape(x, -1, *shape[1:])
        case "broadcast_in_dim" if params["broadcast_dimensions"][:1] == (0,):
            sizes = dict(
                zip(params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True)
            )
            ranked = graph.reshape(x, -1, *(sizes.get(axis, 1) for axis in range(1, len(shape))))
            return graph.op("Expand", ranked, shape)
        case "reduce_sum" if 0 not in params["axes"]:
            return graph.op("ReduceSum", x, params["axes"], keepdims=0)
        case "dot_general" if rank > 1 and np.ndim(given[1]) == 2:
            (left, right), (batched, _) = params["dimension_numbers"]
            if tuple(left) == (rank - 1,) and not batched:
                return graph.op("MatMul", x, given[1].T if right[0] else given[1])
    raise NoOnnxFormError(name)
