"""Writes an export, and puts it in place only if it gives the run's own predictions.

- `model.onnx`, `model.int8.onnx`: from `image`, uint8 RGB `[batch, height, width, 3]`, to the
  outputs below, in opset 17. Pixel scaling, tiling and calibration are inside, and the metadata
  repeats the main fields of `model.json`.
- `model.stablehlo`: for `jax.export.deserialize(bytearray(data)).call(pixels)`. It gives the
  probabilities; or with an operating point, several labels or a number, a dict of the outputs. It
  is lowered for CPU, CUDA and TPU.
- `model.json`: the `headline`, `target`, `target_state`, `classes`, `image_size`, `input`, the
  `output` that decides, `preprocessing`, `backbone`, `scores`, `thresholds`, and the measured
  `parity` and `int8`.
- `classify.py`: a script and a `Classifier` class. It takes files or folders, `--group`, `--int8`
  and `--check`. `Classifier.run` gives every output.
- `README.md`, `index.html`: a model card for the Hugging Face Hub, and a page for the browser.
- `reference.png`, `reference_input.npy`, `reference_output.npy`: a test pattern, its pixels after
  resizing, and its probabilities.
- `trained.safetensors`: only what was trained, as `prompts.*`, `peft.*`, `head.*`, `gates` and for
  `full` also `pretrained.*`. Matrices are `[in, out]`.

The outputs, for each image:

- `probabilities`: float32 `[classes]`.
- `label`: the class's number, at the operating point if there is one. For several labels, `labels`
  takes its place: bool `[labels]`.
- `estimate`, `value`: for a number, in place of those two. The first is float32 `[3]`, the number
  and the ends of its interval (NaN without one).
- `embedding`: the features that the head reads.
- `patch_scores`: a patch head's heat map, float32 `[rows, columns, classes]`.
- `foreign`, `distance`: the mark and the distance from the training images, if the run has a limit.
"""

import dataclasses
import json
import logging
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import pib_jax
from pib_jax import outputs
from pib_jax.config.build import nest
from pib_jax.config.presets import AS_PROBE
from pib_jax.config.values import Key
from pib_jax.data.dataset import Dataset
from pib_jax.data.loading.patches import pillow_chooses_order
from pib_jax.errors import RunError, UserError
from pib_jax.evaluation import centres
from pib_jax.export import request, stablehlo
from pib_jax.export.description import describe
from pib_jax.export.fold import CannotFoldError, Folded, fold, outputs_of
from pib_jax.export.model_card import model_card
from pib_jax.export.request import FILES, INT8_FILE, PAGES
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.storage import scratch_folder, write_json, write_text
from pib_jax.structs import Tree

logger = logging.getLogger(__name__)

TOLERANCE = 1e-3
_FEATURE_TOLERANCE = 0.01
_LOG_TOLERANCE = 0.02  # Saturated probabilities would hide a fault that their logarithms show.
_LARGEST_FILE = 2**31 - 2**26  # Protocol buffers and FlatBuffers both stop at 2 GB.


def export(
    run: TrainedRun,
    output: Path,
    formats: Sequence[str],
    data: str | None = None,
    tolerance: float = request.INT8_TOLERANCE,
) -> dict[str, Any]:
    """Returns the content of `model.json`. `data` and `tolerance` are for the check of int8."""
    tolerance = Key(0.0, "", least=0, most=100).check("int8_tolerance", tolerance)
    card = describe(run)
    original, as_onnx = _in_float32(run), bool({"onnx", "onnx_int8"} & set(formats))
    if sum(leaf.nbytes for leaf in jax.tree.leaves(original.params)) > _LARGEST_FILE:
        raise UserError("This backbone is over the 2 GB that one ONNX or StableHLO file can hold.")
    dataset = run.dataset(data) if "onnx_int8" in formats else None
    try:
        folded = fold(*original)
    except CannotFoldError:
        if as_onnx:
            raise
        folded = original
    if lack := as_onnx and run.lacks():
        logger.warning("%s", lack)
    images = _test_images()
    pixels = np.stack([run.loading.transform.evaluate(image) for image in images])
    own = jax.device_get(jax.jit(outputs_of, static_argnums=0)(*original, pixels))
    expected = run.predictor.target.calibrated(own.pop("logits"), 1.0).astype(np.float32)

    with scratch_folder(output, FILES + PAGES) as scratch:
        if as_onnx:
            card |= _write_onnx(run, folded, scratch, card, (pixels, expected), own)
        if dataset:
            card["int8"] = _write_int8(run, scratch, dataset, tolerance)
        if as_onnx and "onnx" not in formats:
            (scratch / "model.onnx").unlink()
            card["parity"] = {}
        if "stablehlo" in formats:
            logger.info("Writing and checking model.stablehlo.")
            got = stablehlo.write(folded, run.predictor, scratch / "model.stablehlo", pixels)
            card["parity"]["stablehlo"] = _check_parity("stablehlo", got, expected)
        images[0].save(scratch / "reference.png")
        np.save(scratch / "reference_input.npy", pixels[:1])
        np.save(scratch / "reference_output.npy", expected[:1])
        _write_trained(run, card, scratch / "trained.safetensors")
        about = model_card(run, card, [path.name for path in scratch.iterdir()])
        write_text(scratch / "README.md", about)
        write_json(scratch / "model.json", card)
        _put_in_place(scratch, output)
    return card


def _put_in_place(scratch: Path, output: Path) -> None:
    for name in (*FILES, *PAGES):
        if (scratch / name).exists():
            outputs.put(scratch / name, output / name)
        else:
            outputs.remove(output, name)  # It would be another model's.


def _in_float32(run: TrainedRun) -> Folded:
    """The run's model as it was trained, with the temperature inside."""
    model = dataclasses.replace(run.engine.model.in_float32(), temperature=run.temperature)
    return Folded(model, run.engine.backbone.params_for(model.input), run.trainable)


def _write_onnx(
    run: TrainedRun, folded: Folded, folder: Path, card: dict[str, Any], cases: Any, others: Tree
) -> dict[str, Any]:
    """`cases` are pixels and their values, and `others` their outputs by name.

    Returns more of `model.json`.
    """
    import onnx
    import onnxruntime

    from pib_jax.export import onnx_model

    logger.info("Writing and checking model.onnx.")
    model, (pixels, chances) = onnx_model.build(folded, run.predictor), cases
    carried = (
        *("format_version", "classes", "image_size", "preprocessing", "backbone", "thresholds"),
        *("target", "target_state"),
    )
    onnx.helper.set_model_props(model, {key: json.dumps(card[key]) for key in carried})
    onnx.save(model, path := folder / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    (folder / "classify.py").write_text(standalone_script(), encoding="utf-8")
    page = Path(__file__).with_name("index.html").read_text("utf-8")
    page = page.replace("ORDER = false", f"ORDER = {json.dumps(pillow_chooses_order())}")
    (folder / "index.html").write_text(page, encoding="utf-8")
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [one.name for one in session.get_outputs()]
    got = dict(zip(names, session.run(None, {onnx_model.INPUT: pixels}), strict=True))
    error = _check_parity("onnx", got[names[0]], chances)
    gaps = [np.abs(got[k] - one).max() / max(np.abs(one).max(), 1e-6) for k, one in others.items()]
    if detector := run.predictor.detector:
        gaps.append(
            np.abs(got["distance"] - centres.distances(detector.summary, others["embedding"])).max()
        )
    if not np.max(gaps) <= _FEATURE_TOLERANCE:
        raise _mismatch("onnx", "features", np.max(gaps))
    return {"parity": {"onnx": error}, "outputs": names, "web_runtime": request.WEB_RUNTIME}


def _write_int8(run: TrainedRun, folder: Path, data: Dataset, tolerance: float) -> dict[str, Any]:
    from pib_jax.export import int8

    logger.info("Writing and checking %s.", INT8_FILE)
    files = folder / "model.onnx", folder / INT8_FILE
    int8.write(*files)
    return int8.check(run, *files, int8.sample(run, data), tolerance)


def standalone_script() -> str:
    """`classify.py`, with the code of each pib_jax module in place of its import."""

    def code_of(line: re.Match[str]) -> str:
        path = Path(pib_jax.__file__).parent.joinpath(*line[1].split(".")).with_suffix(".py")
        return inlined(path.read_text(encoding="utf-8").split('"""', 2)[2].strip()) + "\n\n"

    def inlined(code: str) -> str:
        return re.sub(r"^from pib_jax\.(\S+) import .*$", code_of, code, flags=re.MULTILINE)

    return inlined(Path(__file__).with_name("classify.py").read_text(encoding="utf-8"))


def _check_parity(kind: str, got: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference in a probability; or in a number, as a share of the largest."""
    got, expected = got[known := ~np.isnan(expected)], expected[known]
    error = float(np.abs(got - expected).max() / max(np.abs(expected).max(), 1))
    logs = np.log(np.maximum(np.abs([got, expected]), 1e-20))
    if not (error <= TOLERANCE and np.abs(logs[0] - logs[1]).max() <= _LOG_TOLERANCE):
        raise _mismatch(kind, "predictions", error)
    return error


def _mismatch(kind: str, what: str, error: float) -> RunError:
    return RunError(
        f"model.{kind} does not give the run's {what} (they are up to {error:.1e} apart), so "
        "nothing was exported. Please report this, with the run's config.json."
    )


def _test_images() -> list[Image.Image]:
    """Coloured clouds under fine stripes. Not square, so that a wrong resize or crop shows."""
    rng, images = np.random.default_rng(0), []
    for cells in (6, 2, 24):
        cloud = Image.fromarray(rng.integers(0, 200, (cells, cells, 3), np.uint8))
        smooth = np.asarray(cloud.resize((400, 300), Image.Resampling.BILINEAR))
        images.append(Image.fromarray(smooth + (np.arange(400) % 3 == 0)[:, None] * np.uint8(55)))
    return images


def _write_trained(run: TrainedRun, card: dict[str, Any], path: Path) -> None:
    """As trained: nothing is folded, and the head is without the temperature."""
    leaves = jax.tree.leaves_with_path(run.trainable)
    tensors = {
        jax.tree_util.keystr(place, simple=True, separator="."): np.ascontiguousarray(leaf)
        for place, leaf in leaves
    }
    settings = {**run.settings, **(AS_PROBE if card["method"] != run.settings["method"] else {})}
    sections = nest({k: v for k, v in settings.items() if k != "model.backbone"}).to_dict()
    carried = ("format_version", "classes", "image_size", "backbone", "temperature", "target_state")
    about = {key: sections[key] for key in ("model", "peft")} | {key: card[key] for key in carried}
    save_file(tensors, path, {key: json.dumps(value) for key, value in about.items()})
    shutil.copymode(path.with_name("reference.png"), path)  # safetensors makes it private.
