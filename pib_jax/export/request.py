"""What an export consists of, and what is refused before it starts. Imports no JAX."""

import contextlib
import importlib.util
from collections.abc import Sequence
from pathlib import Path

from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import check_writable, read_json

EXPORT_FORMAT = 1
"""Of model.json and of the files that it describes."""

_PACKAGES = {"onnx": ("onnx", "onnxruntime"), "stablehlo": ("flatbuffers",)}
FILES = (
    *("model.json", "model.onnx", "model.stablehlo", "classify.py", "trained.safetensors"),
    *("reference.png", "reference_input.npy", "reference_output.npy"),
)


def check_request(output: Path, formats: Sequence[str]) -> None:
    """Only an earlier export is replaced."""
    for name in formats or ("",):
        if name not in _PACKAGES:
            raise unknown_choice("format", name, _PACKAGES)
        if not all(map(importlib.util.find_spec, _PACKAGES[name])):
            raise UserError(
                'Export needs the `export` extra. In the checkout: pip install ".[export]"'
            )
    check_writable(output)
    with contextlib.suppress(UserError):
        if "pib_jax" in read_json(output / "model.json").get("versions", ()):
            return
    for name in FILES:
        if (output / name).exists():
            raise UserError(f"{output} holds a {name} from no export. Choose another --output.")
