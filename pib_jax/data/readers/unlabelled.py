"""Names of folders, and labels, that say that nobody has labelled these images yet."""

import re
from collections.abc import Callable, Collection

from pib_jax.data.readers.inventory import doubt
from pib_jax.data.readers.text import bare_name, words_of
from pib_jax.data.readers.tree import KEEP_ALL

_NO_LABEL = re.compile(
    r"\d*(?:images|photos|data|train|val|test)?"
    r"(?:(?:un|non?|not|notyet|without|missing|to|tobe|needs?)(label|sort|class|categor|annotat)"
    r"(?:s|e|y|l?ed|l?ing|i[sz]ed?|ify|ified|ions?)?|untagged|todo|inbox|topredict)"
    r"(?:images|imgs|photos|pictures|files|data|set|pool|yet|new|old)?\d*"
)


def says_no_label(name: str) -> bool:
    return _NO_LABEL.fullmatch(bare_name(name)) is not None


def without_label(names: Collection[str], is_class: Callable[[str], bool]) -> list[str]:
    """Those that are no class. But beside `torn_label`, `no_label` may be a defect."""
    found = sorted(name for name in names if says_no_label(name) and not is_class(name))
    # A class that is only numbered, as label_0 is, says nothing about labels.
    others = sorted(n for n in names if not says_no_label(n) and not re.search(r"\d$|[ _-].$", n))
    for name in found:
        root = (match := _NO_LABEL.fullmatch(bare_name(name))) and match[1]
        for other in others:
            if root and any(word.startswith(root) for word in words_of(other)):
                doubt(
                    f"Beside {other!r}, {name!r} may be a class, or hold unlabelled images. For a "
                    f"class, set {KEEP_ALL}; otherwise leave its images out with data.exclude."
                )
    return found
