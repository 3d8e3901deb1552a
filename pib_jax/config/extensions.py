"""Which file each of the user's own methods, regularisers and backbones came from."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple


class SourceFile(NamedTuple):
    path: Path
    content: bytes  # As it was when it ran.

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


SOURCES: dict[str, SourceFile] = {}
"""By the name that was added. Code that is typed into a notebook has no file, and no entry."""


OWN_NAMES: dict[str, None] = {}
"""Every name that the user has added, with a file or without."""


def sources_of(settings: Mapping[str, Any]) -> dict[str, SourceFile]:
    """Those that a run with these settings uses."""
    names = [settings["method"], settings["model.backbone"], settings["model.prompt_transform"]]
    names += [*settings["loss.terms"], *settings["model.peft"]]
    names += [settings["model.head_type"], *settings["train.rules"]]
    return {name: SOURCES[name] for name in names if name in SOURCES}
