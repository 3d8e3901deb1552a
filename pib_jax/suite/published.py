"""Published top-1 accuracy of ViT-B/16 (ImageNet-21k) at 224 px. None of it was measured here."""

from pib_jax.data.benchmarks.tasks import BENCHMARKS
from pib_jax.store.result import Result

SOURCES = (
    "Published figures were not measured here, and their protocols differ. PIB: arXiv 2607.21973, "
    "as quoted in github.com/xixiaouab/MM-26-PIB. PIB release: that repository's README. Linear, "
    "Full and VPT-Deep: the compilation at "
    "github.com/synbol/Parameter-Efficient-Transfer-Learning-Benchmark."
)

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
        and result["image_size"] == 224
        and result["test_accuracy"] is not None
    )
