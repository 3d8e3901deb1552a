"""The files of `pib explain`: a page, a table, and a picture for each image."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

from pib_jax import outputs
from pib_jax.errors import UserError
from pib_jax.evaluation.explanation import Explanation, gallery_row, short_name
from pib_jax.pages import html, text
from pib_jax.pages.cells import rounded
from pib_jax.pages.names import shown_paths, without_folders
from pib_jax.pipeline.restore import TrainedRun

MOST_IMAGES, MOST_NEAREST = 500, 50
_COLUMNS = ("path", "label", "confidence", "foreign", "explained", "probability", "heat_map")
_PAGE, _TABLE, _MAPS = "explanations.html", "explanations.csv", "heat_maps"


def check_request(output: Path | None, images: int) -> None:
    if images > MOST_IMAGES:
        raise UserError(f"That is {images:,} images. Explain up to {MOST_IMAGES} at a time.")
    if output:
        outputs.check(output, _PAGE, _TABLE, outputs.HEAT_MAPS)


def write(run: TrainedRun, found: Sequence[Explanation], output: Path) -> Path:
    """Returns the page."""
    pictures, nearest = run.pictures(), max((len(one.nearest) for one in found), default=0)
    names = _shown([one.path for one in found if one.path])
    trained = _shown([near.path for one in found for near in one.nearest])
    parts: list[str] = []
    rows = []
    for number, one in enumerate(found, 1):
        path, file = names.get(one.path or ""), f"{_MAPS}/{number:03}.png"
        name = path or f"Image {number}"
        caption = [
            one.text + f", {one.confidence:.0%}" * (not math.isnan(one.probability)),
            short_name(name),
        ]
        parts.append(html.tag("h2", f"{number}. {short_name(name)}"))
        if one.foreign:
            warning = "This image is foreign: it is unlike the training images. Distrust its label."
            parts.append(html.tag("p", warning, kind="warning"))
        parts.append(gallery_row(one, pictures, caption, nearest))
        mark = None if one.foreign is None else str(one.foreign).lower()
        row = [path, one.text, rounded(one.confidence), mark, one.explained]
        row += [rounded(one.probability), file]
        for near in one.nearest:
            row += [trained[near.path], near.label, f"{near.distance:.6f}"]
        rows.append(row)
    lead = (
        "A heat map is bright at the evidence for the class, the label or a higher number, and "
        "is scaled to its own peak. It shows what the model used, which may be a shortcut and not "
        "the cause."
    )
    notes = (html.tag("p", note) for note in (lead, without_folders(run.lacks())) if note)
    html.write_page(output / _PAGE, f"Why {run.folder.path.name} gave these labels", *notes, *parts)
    kinds = ("nearest", "nearest_label", "nearest_distance")
    header = [*_COLUMNS, *(f"{kind}_{rank + 1}" for rank in range(nearest) for kind in kinds)]
    text.write_csv(output / _TABLE, header, rows)
    outputs.remove(output, outputs.HEAT_MAPS)
    for number, one in enumerate(found, 1):
        one.picture().save(buffer := io.BytesIO(), "PNG")
        outputs.write(output / _MAPS / f"{number:03}.png", buffer.getvalue(), output)
    return output / _PAGE


def _shown(paths: Sequence[str]) -> dict[str, str]:
    return dict(zip(paths, shown_paths(paths), strict=True))
