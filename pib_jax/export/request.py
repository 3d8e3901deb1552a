"""What an export consists of, and what is refused before it starts. Imports no JAX."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from pib_jax import outputs
from pib_jax.errors import UserError, unknown_choice

EXPORT_FORMAT = 3
"""Of model.json and of the files that it describes."""

WEB_RUNTIME = "onnxruntime-web@1.31.1"
INT8_FILE, INT8_TOLERANCE = "model.int8.onnx", 2.0  # In percent of the answers.

_ONNX = "onnx", "onnxruntime"
_PACKAGES = {"onnx": _ONNX, "onnx_int8": _ONNX, "stablehlo": ("flatbuffers",)}
FILES = (
    *("model.json", "model.onnx", INT8_FILE, "model.stablehlo", "classify.py"),
    *("trained.safetensors", "reference.png", "reference_input.npy", "reference_output.npy"),
)
PAGES = ("README.md", "index.html")
"""A user may have files of these names, or edit ours. Then the new ones go beside them."""


def check_request(output: Path, formats: Sequence[str], data: object = None) -> None:
    """Only an earlier export is replaced. `data` is what the user gave to check int8 on."""
    if data is not None and "onnx_int8" not in formats:
        raise UserError("The data is only for checking the format onnx_int8. Ask for that too.")
    for name in formats or ("",):
        if name not in _PACKAGES:
            raise unknown_choice("format", name, _PACKAGES)
        if not all(map(importlib.util.find_spec, _PACKAGES[name])):
            raise UserError(
                'Export needs the `export` extra. In the checkout: pip install ".[export]"'
            )
    outputs.check(output, *(name for name in FILES if name != INT8_FILE or "onnx_int8" in formats))
