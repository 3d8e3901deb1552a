"""A model as a program for `jax.export`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from pib_jax.evaluation import foreign
from pib_jax.evaluation.inference import Predictor
from pib_jax.export.fold import Folded, outputs_of

_FRAMES = "jax_traceback_in_locations_limit"  # Each one names a source file by its whole path.


def gives_dict(predictor: Predictor) -> bool:
    return bool(predictor.thresholds["operating_point"]) or not predictor.target.has_classes


def write(folded: Folded, predictor: Predictor, path: Path, pixels: np.ndarray) -> np.ndarray:
    """Returns the calibrated values that the file gives for these pixels.

    If the largest of those is not the answer, it gives a dict with the outputs of ONNX.
    """
    decides, (values, answer) = gives_dict(predictor), predictor.answers.outputs

    def function(images: Any) -> Any:
        # The model's code needs a known batch size, and under vmap it sees one image.
        rows = jax.vmap(lambda image: outputs_of(*folded, image[None]))(images)
        found = {name: one[:, 0] for name, one in rows.items()}
        found[values] = predictor.target.calibrated(found.pop("logits"), 1.0)
        if not decides:
            return found[values]
        with jax.default_matmul_precision("float32"):
            found |= predictor.judge(found[values], found["embedding"], foreign.contrast(images))
        found[answer] = found.pop("label")
        return found

    (batch,), frames = jax.export.symbolic_shape("batch"), getattr(jax.config, _FRAMES)
    shape = jax.ShapeDtypeStruct((batch, *folded.model.input.shape), np.uint8)
    jax.config.update(_FRAMES, 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(shape)
    finally:
        jax.config.update(_FRAMES, frames)
    path.write_bytes(exported.serialize())
    got = jax.export.deserialize(bytearray(path.read_bytes())).call(pixels)
    return np.asarray(got[values] if decides else got)
