"""What `model.json` says of a run."""

from typing import Any

import jax
import numpy as np

import pib_jax
from pib_jax.errors import UserError
from pib_jax.evaluation import score_text
from pib_jax.export import stablehlo
from pib_jax.export.request import EXPORT_FORMAT
from pib_jax.pages import names
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.store import extensions
from pib_jax.store.result import method_of
from pib_jax.store.weights import FIT_AGAIN

_SCORES = ("test_accuracy", "test_interval", "test_images", "val_accuracy")
_ROUNDING = 2  # In points, and in images: what another machine's arithmetic may change.
_UNCHECKED = (
    "The run stored no digest of its weights, or its own code has changed. It could not be scored "
    "again, so nothing shows that these files still reach this score."
)


def describe(run: TrainedRun) -> dict[str, Any]:
    result, input, predictor = run.result, run.engine.model.input, run.predictor
    cautions = [*score_text.cautions_of(result), *[_UNCHECKED] * (not _earns_its_score(run))]
    answers = predictor.answers
    values = np.zeros((1, answers.width), np.float32)
    decided = stablehlo.gives_dict(predictor)
    example = answers.decide(values) if decided else values
    output = {"name": answers.outputs[decided], "dtype": example.dtype.name}
    output["shape"] = ["batch", *example.shape[1:]]
    pixels = ["batch", *input.shape]
    return {
        "format_version": EXPORT_FORMAT,
        "headline": {"text": score_text.headline_text(result), **result["headline"]}
        | {"cautions": list(map(names.without_folders, cautions))},
        "target": predictor.target.name,
        "target_state": predictor.target.state,
        "classes": list(run.classes),
        "image_size": input.size,
        "input": {"name": "image", "dtype": "uint8", "shape": pixels, "order": "RGB"},
        "output": output,
        "preprocessing": run.loading.transform.describe(),
        "backbone": {**result["backbone"], "name": names.shown(result["backbone"]["name"])},
        "method": method_of(result),
        "temperature": run.temperature,
        "scores": {key: value for key, value in result.items() if key in _SCORES}
        | result.get("scores", {}),
        "thresholds": {**predictor.thresholds} | ({} if predictor.detector else {"foreign": None}),
        "parity": {},
        "versions": {"pib_jax": pib_jax.__version__, "jax": jax.__version__},
    }


def _earns_its_score(run: TrainedRun) -> bool:
    """Weights without a digest, or with edited code, are scored again. False if that cannot be."""
    result = run.result
    split = "test" if result["val_accuracy"] is None or "folds" in result else "val"
    claimed = result["test_accuracy"] if split == "test" else result["val_accuracy"]
    copies = [*extensions.edited(run.folder.path, result).values()]
    if (result["model"]["sha256"] and not copies) or claimed is None:
        return not (copies and result["headline"]["value"] is not None and claimed is None)
    try:
        dataset = run.dataset()
    except UserError:
        return False
    if split not in dataset.splits:
        return False
    scores = run.predictor.viewer.score(dataset, split, "Checking the weights")
    if abs(scores.accuracy - claimed) > _ROUNDING * max(1, 100 / len(scores.labels)):
        gap = f"scores {scores.accuracy:.1f}% on its {split} images, where it scored {claimed:.1f}%"
        if copies:
            raise UserError(f"With the edited code, the model {gap}. Give --extension={copies[0]}.")
        file = run.folder.path / result["model"]["file"]
        raise UserError(f"{file} is damaged: the model {gap}. {FIT_AGAIN}")
    return True
