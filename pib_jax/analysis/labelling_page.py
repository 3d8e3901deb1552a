"""The page on which a person labels the suggested images, and saves their table."""

import hashlib
import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup

from pib_jax.data.images import as_image
from pib_jax.data.readers import labelling
from pib_jax.evaluation.explanation import short_name
from pib_jax.pages import html
from pib_jax.pages.cells import csv_line
from pib_jax.targets import Target

MOST_BUTTONS = 6
_SIDE = 640  # A small flaw must still show.
_STYLE = Markup("""<style>
.gallery { grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)) }
.gallery figure { padding: .5rem; border: 2px solid #e4e8ed; border-radius: .4rem }
.gallery img { cursor: zoom-in } .gallery .large { grid-column: 1 / -1 }
.gallery .large img { max-height: 75vh; cursor: zoom-out } .gallery .done { border-color: #005a8e }
button, input { font: inherit; padding: .3rem .6rem; margin: .3rem .3rem 0 0; max-width: 100%;
  box-sizing: border-box } figure input { width: 100% }
[aria-pressed=true] { background: #005a8e; color: #fff }
#bar { position: sticky; top: 0; background: #fff; padding: .4rem 0; max-width: none }
</style>""")
_LEAD = (
    "Click an image to enlarge it. Skip any that you cannot tell, and it will not train. Your "
    "answers stay in this browser until you save the table. Put that in this page's folder."
)


def write(
    path: Path,
    rows: Sequence[Sequence[str]],
    guesses: Sequence[Sequence[str]],
    target: Target[Any],
    pixel_range: Sequence[float],
) -> None:
    """`rows` are those of the table. A few classes keep one order, so that none is put first."""
    asking, classes = target.asking, target.names * bool(target.asking.buttons)
    likely = (names[not target.has_classes :] for names in guesses)
    offered = likely if len(classes) > asking.buttons else [classes] * len(rows)
    cards = (
        _card(row, [*names, *filter(None, [asking.nothing])], asking.hint, pixel_range)
        for row, names in zip(rows, offered, strict=True)
    )
    table = {
        "name": labelling.TO_LABEL,
        **({"nothing": asking.nothing} if asking.nothing else {}),
        "header": csv_line(labelling.COLUMNS),
        "around": [[csv_line(row[:1])[:-1], csv_line(row[2:])] for row in rows],
    }
    table["key"] = hashlib.sha256(json.dumps(table).encode()).hexdigest()
    bar = Markup('<p id="bar"><button data-table="{}">Save the table</button> <output></output>')
    options = html.join(Markup('<option value="{}">').format(name) for name in classes)
    html.write_page(
        path,
        "Images to label",
        *(_STYLE, html.tag("p", f"{asking.how} {_LEAD}"), bar.format(json.dumps(table))),
        html.tag("div", *cards, kind="gallery"),
        Markup('<datalist id="classes">{}</datalist>').format(options),
        script=Path(__file__).with_suffix(".js").read_text("utf-8"),
    )


def _card(
    row: Sequence[str], offered: Sequence[str], hint: str, pixel_range: Sequence[float]
) -> str:
    image, name = as_image(row[0], pixel_range), short_name(row[0])
    image.thumbnail((_SIDE, _SIDE))
    image.save(buffer := io.BytesIO(), "JPEG", quality=90)
    buttons = (Markup('<button value="{0}">{0}</button>').format(label) for label in offered)
    field = Markup('<input list="classes" placeholder="{}" aria-label="Label of {}">')
    return html.figure(
        buffer.getvalue(),
        name,
        html.tag("div", name),
        *buttons,
        field.format(hint, name),
        kind="jpeg",
    )
