"""Forecasts a compiled step's time from its optimised HLO.

A kernel takes the longer of moving its arrays and doing its arithmetic, and a launch. Caches,
tiling and overlap are ignored, so this is a model of a card and never a measurement.
"""

import dataclasses
import json
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from pib_jax.errors import RunError
from pib_jax.speed.cards import Card

PARTS = ("products", "attention", "other")

_NO_KERNEL = {"bitcast", "constant", "get-tuple-element", "opt-barrier", "parameter", "tuple"}
_CONTROL_FLOW = {"call", "conditional", "while"}
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")
_LINE = re.compile(
    r"%(?P<name>\S+) = (?P<result>.+?) (?P<opcode>[a-z][a-z-]*)\((?P<operands>[^)]*)\)(?P<tail>.*)"
)
_SLICE_READS = 64  # A kernel that slices is taken to read at most this many times its output.


class _Array(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * (1 if self.dtype == "pred" else int(re.sub(r"\D", "", self.dtype)) // 8)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    part: str  # One of PARTS.
    bytes: int
    operations: int
    seconds: float


def kernels(hlo: str, card: Card) -> Iterator[Kernel]:
    """Each product must be a cuBLAS call. Any other custom call counts as fused attention."""
    arrays: dict[str, list[_Array]] = {}
    for line in _LINE.finditer(hlo.partition("\nENTRY ")[2]):
        name, opcode, tail = line["name"], line["opcode"], line["tail"]
        written = arrays[name] = [
            _Array(dtype, tuple(int(side) for side in sides.split(",") if side))
            for dtype, sides in _ARRAY.findall(line["result"])
        ]
        if opcode in _NO_KERNEL:
            continue
        if opcode in _CONTROL_FLOW:
            raise RunError(f"The step holds a `{opcode}`, whose time cannot be forecast.")
        operands = dict.fromkeys(re.findall(r"%([^\s,]+)", line["operands"]))
        read = [array for operand in operands for array in arrays[operand]]
        part, operations, rate = "other", 0, math.inf
        if 'custom_call_target="__cublas' in tail:
            written = written[:-1]  # The last is scratch space.
            part, (operations, rate) = "products", _product(read[0], written[0], tail, card)
        elif opcode == "custom-call":
            written = [array for array in written if len(array.shape) == 4]
            products = 2 if len(written) == 1 else 5  # The backward kernel has three outputs.
            operations = products * 2 * read[0].size * read[1].shape[1]
            part, rate = "attention", card.attention_rate
        incoming, outgoing = (sum(array.bytes for array in side) for side in (read, written))
        moved = outgoing + (min(incoming, _SLICE_READS * outgoing) if "slice" in name else incoming)
        seconds = max(moved / card.bytes_per_second, operations / rate) + card.launch_seconds
        yield Kernel(name, part, moved, operations, seconds)


def _product(left: _Array, result: _Array, tail: str, card: Card) -> tuple[int, float]:
    """A cuBLAS call's operations, and the rate of the units that do them."""
    settings = json.JSONDecoder().raw_decode(tail.partition("backend_config=")[2])[0]
    gemm = settings["gemm_backend_config"]
    summed = gemm["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    exact = "HIGHEST" in gemm["precision_config"]["operand_precision"]
    unit = "tf32" if left.dtype == "f32" and not exact else left.dtype
    depth = math.prod(left.shape[int(axis)] for axis in summed)
    return 2 * result.size * depth, card.product_rates[unit]
