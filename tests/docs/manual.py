"""The manual's pages, and the blocks of code in them."""

import re
from typing import NamedTuple

import toys

DOCS = toys.ROOT / "docs"
GUIDES = [toys.ROOT / "README.md", *sorted(set(DOCS.glob("*.md")) - {DOCS / "changelog.md"})]
PAGES = [toys.ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
_MARK = re.compile(r"# Needs a (download|GPU|cluster)( and a GPU)?\.\n")


class Block(NamedTuple):
    language: str
    title: str  # The file that a reader saves it as.
    text: str

    @property
    def runs(self):
        return self.language in ("sh", "python") and not _MARK.match(self.text)

    @property
    def lines(self):
        return self.text.replace("\\\n", "").splitlines()


def blocks(page):
    found = re.findall(
        r'^```(\w*)(?: title="(.*?)")?\n(.*?)^```', page.read_text("utf-8"), re.S | re.M
    )
    return [Block(*one) for one in found]
