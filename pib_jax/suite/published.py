"""Published top-1 accuracy of ViT-B/16 (ImageNet-21k) at 224 px. None of it was measured here."""

from collections.abc import Iterable
from typing import NamedTuple

from pib_jax.data.benchmarks.tasks import BENCHMARKS
from pib_jax.store.result import Result
from pib_jax.suite.plan import Plan


class Source(NamedTuple):
    place: str
    protocol: str  # On VTAB-1k, as `suite.protocol` names it; or `unchecked`.


_COMPILED = "compiled at github.com/synbol/Parameter-Efficient-Transfer-Learning-Benchmark"
_VPT = Source(f"VPT's paper (arXiv 2203.12119), as {_COMPILED}", "vtab")
_LATER = Source(f"their papers, as {_COMPILED}", "unchecked")
_SOURCES = {
    **dict.fromkeys(("Linear", "Full", "VPT-Deep"), _VPT),
    **dict.fromkeys(("HST", "GPS"), _LATER),
    "PIB": Source("arXiv 2607.21973, as quoted at github.com/xixiaouab/MM-26-PIB", "paper"),
    "PIB release": Source(
        "github.com/xixiaouab/MM-26-PIB, with further modules on 6 tasks and augmentation on 11",
        "vtab",
    ),
}
_PROTOCOLS = {
    "vtab": "trained on the training and validation images, and scored at the last epoch",
    "paper": "trained on the training images, and scored at the best validation epoch",
    "unchecked": "under a protocol that we have not checked",
}

# In the order of BENCHMARKS.
_FIGURES = {
    "Linear": {
        "vtab": "63.4 85.0 63.2 97.0 86.3 36.6 51.0  78.5 87.5 68.6 74.0"
        "  34.3 30.6 33.2 55.4 12.5 20.0 9.6 19.2",
        "fgvc": "85.3 75.9 97.9 86.2 51.3",
    },
    "Full": {
        "vtab": "68.9 87.7 64.3 97.2 86.9 87.4 38.8  79.7 95.7 84.2 73.9"
        "  56.3 58.6 41.7 65.5 57.5 46.7 25.7 29.1",
        "fgvc": "87.3 82.7 98.8 89.4 84.5",
    },
    "VPT-Deep": {
        "vtab": "78.8 90.8 65.8 98.0 88.3 78.1 49.6  81.8 96.1 83.4 68.4"
        "  68.5 60.0 46.5 72.8 73.6 47.9 32.9 37.8",
        "fgvc": "88.5 84.2 99.0 90.2 83.6",
    },
    "HST": {
        "vtab": "76.7 94.1 74.8 99.6 91.1 91.2 52.3  87.1 96.3 88.6 76.5"
        "  85.4 63.7 52.9 81.7 87.2 56.8 35.8 52.1",
    },
    "GPS": {
        "vtab": "81.1 94.2 75.8 99.4 91.7 91.6 52.4  87.9 96.2 86.5 76.5"
        "  79.9 62.6 55.0 82.4 84.0 55.4 29.7 46.1",
    },
    "PIB": {
        "vtab": "80.2 92.0 75.0 99.3 91.0 88.36 55.0  85.0 96.9 84.9 76.5"
        "  84.2 71.0 52.6 81.2 82.3 50.0 35.0 49.1",
        "fgvc": "90.4 87.1 99.6 92.0 91.4",
        "hta": "79.2 91.0 87.3 93.0 99.6 91.1 93.8 99.2 98.4 97.5",
    },
    "PIB release": {
        "vtab": "85.39 91.60 71.38 98.99 90.92 88.04 56.63  84.58 95.59 86.84 72.55"
        "  81.25 64.09 49.74 80.96 88.56 52.80 31.69 44.47",
    },
}

PUBLISHED: dict[str, dict[str, float]] = {
    method: {
        task: float(figure)
        for benchmark, figures in rows.items()
        for task, figure in zip(BENCHMARKS[benchmark], figures.split(), strict=True)
    }
    for method, rows in _FIGURES.items()
}


def comparable(result: Result) -> bool:
    """Whether a run had the data, backbone and image size of the published figures."""
    return (
        result["data"]["official"]
        and result["data"]["variant"] != "vtab-1k-jpeg"
        and result["backbone"]["name"] == "vit_b16_in21k"
        and not result.get("blocks")
        and result["image_size"] == 224
        and result["test_accuracy"] is not None
    )


def protocol_of(method: str, plan: Plan) -> str:
    """Of the method's published figures on these tasks."""
    protocol = _SOURCES[method].protocol
    return "unchecked" if protocol == "vtab" and not plan.on_vtab else protocol


def shares_protocol(method: str, plan: Plan) -> bool:
    ours = plan.protocol if plan.keeps_last == (plan.protocol == "vtab") else ""
    return protocol_of(method, plan) == ours


def describe(methods: Iterable[str], plan: Plan) -> str:
    """For a caption: each method's source and protocol."""
    alike: dict[str, list[str]] = {}
    for method in methods:
        how = _PROTOCOLS[protocol_of(method, plan)]
        how += ", as here" if shares_protocol(method, plan) else ""
        alike.setdefault(f"{_SOURCES[method].place}; {how}", []).append(method)
    notes = [f"{', '.join(same)}: {source}." for source, same in alike.items()]
    return " ".join(["Published figures were not measured here.", *notes]) if notes else ""
