"""A study on VTAB-1k: the path penalty and layer-wise weighting, each on and off (Table 5).

Weighting off means no gates, and each depth schedule held at its mean.
"""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    config = benchmark_config("vtab", task)
    no_path = {"loss.terms": ("compression", "sufficiency")}
    flat = {"method": "pib", "loss.weights.compression": 0.055, "loss.weights.sufficiency": 0.055}
    config.suite.arms = {
        "neither": flat | no_path,
        "path_only": flat,
        "weighting_only": {"method": "pib_routed", **no_path},
        "both": {"method": "pib_routed"},
    }
    return config
