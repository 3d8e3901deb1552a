"""A study on VTAB-1k: VPT against PIB as more of the blocks get prompts (the paper's Figure 3)."""

from ml_collections import ConfigDict

from pib_jax.config import benchmark_config


def get_config(task: str = "") -> ConfigDict:
    config = benchmark_config("vtab", task)
    config.suite.sweep = {"model.prompt_depth": (1, 3, 6, 9, 12)}
    return config
