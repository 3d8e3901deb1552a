"""A model as a program for `jax.export`."""

from pathlib import Path
from typing import Any

import jax
import numpy as np

from pib_jax.evaluation import foreign
from pib_jax.evaluation.inference import Predictor
from pib_jax.export.fold import Folded, outputs_of

_FRAMES = "jax_traceback_in_locations_limit"  # Each one names a source file by its whole path.


def write(folded: Folded, predictor: Predictor, path: Path, pixels: np.ndarray) -> np.ndarray:
    """Returns the probabilities that the file gives for these pixels.

    With an operating point they do not decide, so it gives a dict with the outputs of ONNX.
    """
    decides = bool(predictor.thresholds["operating_point"])

    def function(images: Any) -> Any:
        # The model's code needs a known batch size, and under vmap it sees one image.
        rows = jax.vmap(lambda image: outputs_of(*folded, image[None]))(images)
        chances, features = (one[:, 0] for one in rows)
        if not decides:
            return chances
        with jax.default_matmul_precision("float32"):
            found = predictor.judge(chances, features, foreign.contrast(images))
        return {"probabilities": chances, "embedding": features, **found}

    (batch,), frames = jax.export.symbolic_shape("batch"), getattr(jax.config, _FRAMES)
    shape = jax.ShapeDtypeStruct((batch, *folded.model.input.shape), np.uint8)
    jax.config.update(_FRAMES, 0)
    try:
        exported = jax.export.export(jax.jit(function), platforms=("cpu", "cuda", "tpu"))(shape)
    finally:
        jax.config.update(_FRAMES, frames)
    path.write_bytes(exported.serialize())
    got = jax.export.deserialize(bytearray(path.read_bytes())).call(pixels)
    return np.asarray(got["probabilities"] if decides else got)
