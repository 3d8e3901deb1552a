"""Turns the manual's `math` blocks into MathML as the site is built, so a page needs no script."""

from typing import Any

from latex2mathml.converter import convert


def as_mathml(source: str, *_: Any, **__: Any) -> str:
    return f'<p style="overflow-x: auto; font-size: 1.2em">{convert(source, display="block")}</p>'
