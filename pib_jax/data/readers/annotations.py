"""The exports of labelling tools, as tables with a row for each label that an image has."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from defusedxml import ElementTree

from pib_jax.data.readers.delimited import Line, Table, as_text
from pib_jax.data.readers.text import split_in_name
from pib_jax.errors import UserError


class NoImagesError(UserError):
    """A table is about something else."""


def is_coco(value: Any) -> bool:
    return isinstance(value, dict) and {"images", "categories"} <= value.keys()


def read_coco(path: Path, coco: dict[str, Any]) -> Table:
    """An image's labels are the categories of its annotations. Its other fields are columns."""
    try:
        names = {category["id"]: category["name"] for category in coco["categories"]}
        labels: dict[object, list[str]] = {image["id"]: [] for image in coco["images"]}
        for note in coco.get("annotations", ()):
            labels[note["image_id"]].append(as_text(names[note["category_id"]]))
        if len(labels) < len(coco["images"]) or len(names) < len(coco["categories"]):
            raise UserError(f"{path} gives one id to two images or categories. Export it again.")
        images = [(image["file_name"], labels[image["id"]], image) for image in coco["images"]]
    except (KeyError, TypeError) as error:
        raise UserError(
            f"{path} is not in COCO's form: a field or an id is missing ({error}). Export it again."
        ) from None
    own = ("file_name", "id", "width", "height", "license", "coco_url", "flickr_url")
    return _table(
        path, [(*row, {k: v for k, v in i.items() if k not in own}) for *row, i in images]
    )


def read_cvat(path: Path) -> Table:
    """An image's labels are those of its tags; and of its shapes, if some image has only those."""
    try:
        root = ElementTree.parse(path).getroot()
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:  # Entities are refused too.
        raise UserError(f"{path} is not plain, valid XML ({error}). Export it again.") from None
    if root.tag != "annotations" or root.find("image[@name]") is None:
        raise NoImagesError(f'{path} lists no images. Of XML files, "CVAT for images" is read.')
    images = root.findall("image[@name]")
    tagged = all(image.find("tag") is not None for image in root.findall("image/*[@label]/.."))
    subsets = {image.get("subset", "default") for image in images}
    splits = {subset: split_in_name(subset) for subset in subsets}
    # CVAT calls the subset `default` unless someone has named it.
    if has_splits := any(splits.values()):
        splits["default"] = None if "train" in splits.values() else "train"

    def row(image: Any) -> tuple[Any, ...]:
        labels = [mark.get("label") for mark in image.findall("tag" if tagged else "*[@label]")]
        subset = image.get("subset", "default")
        split = {"split": splits[subset] or subset} if has_splits else {}
        return image.get("name"), labels, split | {"CVAT subset": subset}

    return _table(path, list(map(row, images)))


def _table(path: Path, images: Sequence[tuple[Any, ...]]) -> Table:
    """Each image is its name, its labels and its other fields."""
    others = list(dict.fromkeys(name for *_, fields in images for name in fields))
    others = [name for name in others if name not in ("path", "label")]
    lines = [
        Line.of(0, map(as_text, (name, label, *map(fields.get, others))))
        for name, labels, fields in images
        for label in dict.fromkeys(labels) or [""]
    ]
    return Table(path, ["path", "label", *others], lines, has_gaps=True)


def without_nesting(place: object, task: dict[str, Any]) -> Iterable[dict[str, Any]]:
    """Label Studio's full form, as its short form would give it: a record for each opinion."""
    if not (isinstance(task.get("data"), dict) and "annotations" in task):
        return [task]
    try:
        opinions = [
            [label for part in note["result"] for label in part["value"].get("choices", ())]
            for note in task["annotations"]
            if not note.get("was_cancelled")
        ]
    except (KeyError, TypeError, AttributeError):
        raise UserError(f"{place}: its annotations are not in Label Studio's form.") from None
    distinct = {str(labels): labels for labels in opinions if labels}.values()
    return [task["data"] | {"choice": labels} for labels in distinct or [[]]]
