"""A study on VTAB-1k: VPT, and then each part of PIB added in turn (the paper's Table S6)."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    config = benchmark_config("vtab", task)
    config.suite.arms = {
        "vpt": {"method": "vpt"},
        "with_compression": {"method": "pib", "loss.terms": ("compression",)},
        "with_sufficiency": {"method": "pib", "loss.terms": ("compression", "sufficiency")},
        "with_path": {"method": "pib"},
        "with_routing": {"method": "pib_routed"},
    }
    return config
