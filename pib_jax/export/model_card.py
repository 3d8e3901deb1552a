"""An export's README.md, which the Hugging Face Hub shows as its model card."""

import re
from collections.abc import Collection
from typing import Any

from huggingface_hub import EvalResult, ModelCardData

from pib_jax.evaluation import threshold_text
from pib_jax.export.request import WEB_RUNTIME
from pib_jax.models.published import BACKBONES
from pib_jax.pages.text import markdown
from pib_jax.pipeline.restore import TrainedRun
from pib_jax.store.headline import MEASURES, measure_name, show
from pib_jax.store.result import first_blocks, unscored_refit

_LISTED_CLASSES = 100
_SCORED = {"test": "test", "folds": "cross-validation"}
# The Hub refuses a card with a licence that it does not know.
_LICENCES = re.compile(r"apache-2\.0|mit|bsd-[23]-clause|cc-by(-nc)?(-sa)?-4\.0")


def model_card(run: TrainedRun, card: dict[str, Any], files: Collection[str]) -> str:
    result, backbone, classes = run.result, card["backbone"], card["classes"]
    data = re.split(r"[/\\]", result["data"]["name"].rstrip("/\\"))[-1]  # Not the user's path.
    names = ", ".join(map(markdown, classes[:_LISTED_CLASSES]))
    size, target = card["image_size"], run.predictor.target
    images = result["data"]["images"].get(run.settings["data.train_split"])
    parts = [
        f"---\n{_metadata(card, data).to_yaml()}\n---",
        f"# {target.title}: {markdown(data)}",
        f"This model gives an image {target.predicts}: {names}"
        f"{' and more' * (len(classes) > _LISTED_CLASSES)}. It is {markdown(backbone['name'])}"
        f"{first_blocks(result)} at {size} px, adapted in pib_jax"
        f"{f' on {images:,} images' if images else ''} (method: {markdown(card['method'])}). "
        "The files hold that backbone, whose "
        f"licence is {markdown(backbone['licence'])}.",
        "## Scores",
        *_scores(run, card),
        "## Use",
        *_use(card, files),
        "## Limits",
        "The scores hold for new images only as far as those are like the training images. The "
        "model answers for every image, even if no answer fits."
        + " `foreign` marks blank frames and other kinds of picture, but can miss a new class of "
        "the same kind." * _marks(card),
    ]
    return "\n\n".join(parts) + "\n"


def _metadata(card: dict[str, Any], data: str) -> ModelCardData:
    licence, row = card["backbone"]["licence"].lower(), BACKBONES.get(card["backbone"]["name"])
    scores, headline = None, card["headline"]
    if headline["value"] is not None and headline["split"] in _SCORED:
        task, value = ("image-classification", "imagefolder", data), headline["value"]
        value /= 100 if MEASURES[headline["measure"]].percent else 1
        scores = [
            EvalResult(
                *task,
                headline["measure"],
                round(value, 4),
                dataset_split=_SCORED[headline["split"]],
            )
        ]
    return ModelCardData(
        base_model=row.hub.partition("@")[0] if row and row.hub else None,
        eval_results=scores,
        library_name="onnx" if "outputs" in card else None,
        license=licence if _LICENCES.fullmatch(licence) else "other",
        model_name=data if scores else None,
        pipeline_tag="image-classification",
        tags=["pib_jax"],
    )


def _scores(run: TrainedRun, card: dict[str, Any]) -> list[str]:
    limit, point = card["thresholds"]["foreign"], card["thresholds"]["operating_point"]
    lines = [markdown(card["headline"]["text"]), *map(markdown, card["headline"]["cautions"])]
    if unscored_refit(run.result):
        lines.append("Its probabilities are not calibrated, since no images were held out.")
    for one in filter(None, (point, card["thresholds"].get("group_point"))):
        unit = threshold_text.unit(one["split"], "group" in one)
        cost = f"On the {unit}: {threshold_text.of_cost(one['cost'])}."
        lines.append(f"{markdown(threshold_text.of_point(one))} {cost}")
    if limit and _marks(card):
        lines.append(f"It marks foreign images. {threshold_text.of_limit(limit)}")
    return lines + ([describe_int8(card)] if "int8" in card else [])


def _marks(card: dict[str, Any]) -> bool:
    """Without an operating point, StableHLO gives only the probabilities."""
    thresholds = card["thresholds"]
    return bool(thresholds["foreign"] and ("outputs" in card or _decides(card)))


def _decides(card: dict[str, Any]) -> bool:
    """Whether the answer is another than the largest probability."""
    return bool(card["output"]["name"] != "probabilities")


def _use(card: dict[str, Any], files: Collection[str]) -> list[str]:
    shape, lines = ", ".join(map(str, card["input"]["shape"])), []
    given = f"uint8 RGB `[{shape}]`, resized as `model.json` says"
    if "classify.py" in files:
        outputs = ", ".join(f"`{name}`" for name in card["outputs"])
        lines += [
            "```sh\npip install onnxruntime numpy pillow\npython classify.py photo.jpg\n```",
            f"The ONNX input `image` is {given}. The outputs are {outputs}.",
            "To try it in a browser, run these in this folder, and open the address that is shown:",
            f"```sh\nnpm install --prefix . {WEB_RUNTIME}\n"
            "python3 -m http.server --bind 127.0.0.1\n```",
        ]
    if "model.stablehlo" in files:
        into = "a dict of outputs" if _decides(card) else "probabilities"
        lines.append(f"`model.stablehlo` is for `jax.export`. It turns {given}, into {into}.")
    if card["thresholds"]["operating_point"]:
        lines.append("Go by the output `label`: the largest probability is often another class.")
    return lines


def describe_int8(card: dict[str, Any]) -> str:
    figures = card["int8"]
    where = " at the operating point" * bool(card["thresholds"]["operating_point"])
    kind = "held-out" if figures["held_out"] else "training"
    measure = card["headline"]["measure"] if card["headline"]["measure"] in figures else "accuracy"
    scores = " to ".join(show(measure, figures[measure][form]) for form in ("float", "int8"))
    return (
        f"On {figures['images']:,} {kind} images, int8 changes {figures['changed_labels']:,} "
        f"label(s), and the {measure_name(measure)}{where} goes from {scores}."
    )
