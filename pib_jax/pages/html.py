"""Builds one self-contained HTML page. A `str` is escaped; only `Markup` passes as it is."""

import base64
import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from urllib.parse import quote

from markupsafe import Markup

from pib_jax import outputs
from pib_jax.pages.cells import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
  max-width: 68rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h1 { font-size: 1.7rem } h2 { margin-top: 2.5rem; border-bottom: 1px solid #d5dae1 }
p, li, figcaption { max-width: 52rem } a { color: #005a8e }
.scroll { overflow-x: auto; margin: 1rem 0 }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: .92rem }
th, td { padding: .3rem .7rem; text-align: right; vertical-align: top;
  border-bottom: 1px solid #e4e8ed }
thead th { border-bottom: 2px solid #8a94a3; vertical-align: bottom }
tbody + tbody { border-top: 2px solid #8a94a3 } .left { text-align: left }
figure { margin: 1.5rem 0 } img { max-width: 100% }
figcaption, small { color: #4d5766; font-size: .88rem }
.warning { background: #fff6e0; border-left: 4px solid #e69f00; padding: .5rem .8rem }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(12rem, 1fr)); gap: 1rem }
.gallery + .gallery { margin-top: 1.2rem }
.gallery figure { margin: 0 } .gallery img { width: 100%; aspect-ratio: 1; object-fit: contain;
  background: #f1f3f6 }
"""


def join(parts: Iterable[str], between: str = "") -> Markup:
    return Markup.escape(between).join(parts)


def tag(name: str, *content: str, kind: str = "") -> Markup:
    """An element such as `p`, `h2` or `li`; `kind` is its CSS class."""
    style = Markup(' class="{}"').format(kind) if kind else ""
    return Markup("<{0}{1}>{2}</{0}>").format(name, style, join(content))


def bullets(items: Iterable[str]) -> Markup:
    return tag("ul", *(tag("li", item) for item in items))


def link(text: str, target: Path | str) -> Markup:
    """To a file, by its path from the page's folder."""
    return Markup('<a href="{}">{}</a>').format(quote(bytes(Path(target))), text)


def table(header: Sequence[str], *sections: Iterable[Sequence[str]], left: int = 1) -> Markup:
    """The first `left` columns hold names, and the others numbers."""

    def line(row: Sequence[str], cell: str) -> Markup:
        return tag("tr", *(tag(cell, c, kind="left" * (i < left)) for i, c in enumerate(row)))

    bodies = (tag("tbody", *(line(row, "td") for row in section)) for section in sections)
    return tag("div", tag("table", tag("thead", line(header, "th")), *bodies), kind="scroll")


def figure(image: bytes, alt: str, *caption: str, kind: str = "png") -> Markup:
    """Embeds a PNG or JPEG file."""
    picture = Markup('<img src="data:image/{};base64,{}" alt="{}">').format(
        kind, base64.b64encode(image).decode(), alt
    )
    return tag("figure", picture, tag("figcaption", *caption))


def write_page(path: Path, title: str, *parts: str, script: str = "") -> None:
    """The page can fetch nothing, and run no script but this one of ours."""
    policy = _POLICY
    if script:
        digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
        policy += f"; script-src 'sha256-{digest}'"
        parts = (*parts, tag("script", Markup(script)))
    page = Markup(
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{4}'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" content="{0}"><link rel="icon" href="data:,">'
        "<title>{1}</title><style>{2}</style></head>\n<body><h1>{1}</h1>\n{3}\n</body></html>\n"
    ).format(policy, title, Markup(_STYLE), join(parts, "\n"), Markup(outputs.GENERATOR))
    outputs.write(path, printable(str(page)))
