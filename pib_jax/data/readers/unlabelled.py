"""Names of folders, and labels, that say that nobody has labelled these images yet."""

import re
from collections.abc import Callable, Collection

from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.text import bare_name, words_of
from pib_jax.data.readers.tree import KEEP_ALL

_FILLER = (
    r"(?:\d|images?|imgs|photos|pictures|files|data|set|train|val|test"
    r"|pool|batch|part|raw|extra|more|yet|new|old)*"
)
_NO_LABEL = re.compile(
    rf"{_FILLER}"
    r"(?:(un|non?|not|notyet|without|missing|to|tobe|needs?)(label|sort|class|categor|annotat)"
    r"(s|e|y|l?ed|l?ing|i[sz]ed?|ify|ified|ions?)?|untagged|todo|inbox|topredict)"
    rf"{_FILLER}"
)
_NOT_DONE = re.compile(r"un(labell?ed|sorted|classified|categori[sz]ed|annotated)")
_SOUND = re.compile(r"no(defect|damage|fault|finding|anomaly)s?")


def says_no_label(name: str) -> bool:
    return _NO_LABEL.fullmatch(bare_name(name)) is not None


def without_label(names: Collection[str], is_class: Callable[[str], bool]) -> list[str]:
    """Those that are no class. A name that can be read either way stops the run."""
    found = sorted(name for name in names if says_no_label(name) and not is_class(name))
    classes = sorted(name for name in names if not says_no_label(name))
    unsure = [f"Beside {b!r}, {a!r}" for a in found for b in classes if _are_defects(a, b)]
    unsure += (
        repr(name)
        for name in classes
        if any(map(_NOT_DONE.fullmatch, words_of(name))) and not is_class(name)
    )
    if unsure:
        doubt(
            f"{unsure[0]} may be a class, or hold unlabelled images. For a class, set {KEEP_ALL}; "
            "otherwise leave its images out with data.exclude."
        )
    return found


def _are_defects(name: str, other: str) -> bool:
    """As `no_label` is beside `torn_label`, or beside `no_cap`."""
    match, words = _NO_LABEL.fullmatch(bare_name(name)), words_of(other)
    # A class that is only numbered, as label_0 is, says nothing about labels.
    if not (match and match[2]) or re.search(r"\d$|[ _-].$", other):
        return False
    lacks_too = len(words) > 1 and match[1] in words and not _SOUND.fullmatch(bare_name(other))
    is_thing = match[2] == "label" and match[3] in (None, "s")
    return (is_thing and lacks_too) or any(word.startswith(match[2]) for word in words)
