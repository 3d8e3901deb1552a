"""Until version 2 of a run and 3 of a suite, plain accuracy on all images led, and selected."""

import contextlib
import copy
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pib_jax.data.balance import uneven
from pib_jax.data.benchmarks.tasks import TASKS
from pib_jax.store.headline import OF_VALIDATION, SPLIT_NAMES, Headline, about_chance, unscored

Record = dict[str, Any]

_AS_THEN = {"train.select_by": "accuracy"}


def config_v2(path: Path, record: Record) -> Record:
    return record | _AS_THEN


def suite_v3(path: Path, record: Record) -> Record:
    """The runs that are still to come select as the others did."""
    record = copy.deepcopy(record)
    with contextlib.suppress(KeyError, TypeError, AttributeError):  # The caller says so.
        for presets in (record["plan"]["presets"], *record["plan"]["own_presets"].values()):
            presets["defaults"] = presets["defaults"] | _AS_THEN
    return record


def result_v2(path: Path, record: Record) -> Record:
    """It gets the most honest headline that its fields allow."""
    if "refit_of" in record:  # Its temperature was made for its source's weights.
        record = record | {"temperature": 1.0}
    try:
        headline = _headline(record, _labels(path.with_name("images.parquet")))
        record = {**record, "headline": headline, "val_score": record["val_accuracy"]}
        if tests := record.get("other_tests"):
            record["other_tests"] = {name: _other_test(test) for name, test in tests.items()}
        if probe := record["probe"]:
            record["probe"] = probe | _probe(probe, record)
    except (KeyError, IndexError, TypeError, ValueError, AttributeError):
        pass  # The caller says that it is damaged.
    return record


def _headline(result: Record, labels: dict[str, np.ndarray]) -> Headline:
    classes, data, old = result["classes"], result["data"], result.get("headline") or {}
    split = next((s for s in ("test", "val") if result[f"{s}_accuracy"] is not None), None)
    headline = unscored("accuracy", len(classes))
    if not split:
        return headline
    images, value = data["images"][split], result[f"{split}_accuracy"]
    headline.update({"split": split, "value": value, "value_on_all": value, "images": images})
    headline["groups"] = result.get(f"{split}_groups", images)
    headline["interval"] = result.get(f"{split}_interval") or old.get("interval")
    headline["chance"] = headline["commonest_share"] = old.get("commonest_share")
    headline["calibration_error"] = old.get("calibration_error")
    headline["uncalibrated_error"] = old.get("uncalibrated_error")
    headline["classes"] = [classes[i] for i in np.unique(labels[split])] if labels else None
    own = not (data["official"] or data["name"] in TASKS or data["name"].startswith("tfds:"))
    leaks = [one for one in result.get("overlaps", []) if one["split"] == split]
    balanced = result.get(f"{split}_balanced_accuracy")
    if own and leaks:
        _without_leaks(headline, leaks)
    elif own and balanced is not None and uneven(_class_sizes(headline, labels)):
        headline.update({"measure": "balanced_accuracy", "value": balanced, "interval": None})
        headline["value_on_all"] = balanced
        headline["chance"] = 100 / len(headline["classes"] or classes)
    effect = "and do not count" if own else "which flatters the score"
    headline["cautions"] = [
        *(
            f"{one['images']:,} {SPLIT_NAMES[split]} image(s) {one['what']}, {effect}."
            for one in leaks
        ),
        *about_chance(headline),
        *[OF_VALIDATION] * (split == "val"),
    ]
    if headline["value"] is not None and not headline["interval"]:
        headline["cautions"].append("The run did not store its interval. `pib evaluate` gives it.")
    return headline


def _without_leaks(headline: Headline, leaks: list[Record]) -> None:
    """Of the other images, only their plain accuracy was stored."""
    headline["left_out"] = sum(one["images"] for one in leaks)
    headline["images"] = headline["groups"] = headline["images"] - headline["left_out"]
    headline.update({"value": leaks[0]["rest_accuracy"], "interval": None, "classes": None})
    headline["chance"] = headline["commonest_share"] = None


def _class_sizes(headline: Headline, labels: dict[str, np.ndarray]) -> np.ndarray:
    """Without a table, as even as the share of the commonest class allows."""
    if labels:
        return np.bincount(labels["train"])
    share, others = (headline["commonest_share"] or 0) / 100, headline["model_classes"] - 1
    return headline["images"] * np.array([share, *[(1 - share) / others] * others])


def _labels(table: Path) -> dict[str, np.ndarray]:
    """Of each split. Early runs have no table, and a damaged one is refused where it is needed."""
    try:
        file = pq.ParquetFile(pa.BufferReader(table.read_bytes()))
        rows = file.read(["label_id", "split", "base_split"]).to_pydict()
        labels, splits, base = (np.array(rows[n]) for n in ("label_id", "split", "base_split"))
    except (OSError, pa.ArrowException, KeyError):
        return {}
    return {"train": labels[base == "train"], **{s: labels[splits == s] for s in ("val", "test")}}


def _other_test(test: Record) -> Record:
    """The score without the images that the run had seen was not stored."""
    headline = unscored("accuracy", test["classes"])
    headline.update({"split": "test", "classes": None, "interval": test["interval"]})
    headline["value"] = headline["value_on_all"] = test["accuracy"]
    headline["images"] = headline["groups"] = test["images"]
    if seen := test["seen"]:
        headline["cautions"] = [
            f"{seen:,} test image(s) are training or validation images, which flatters the score."
        ]
    return test | {"headline": headline}


def _probe(probe: Record, result: Record) -> Record:
    """Its counts were of images, even where its test was of groups."""
    headline = result["headline"]
    score = None if headline["left_out"] else probe[headline["measure"]]
    single = result.get("test_groups", result["test_images"]) == result["test_images"]
    return {"score": score, "unit": "images" if single else None}
