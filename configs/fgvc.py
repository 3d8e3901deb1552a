"""FGVC: `--config=configs/fgvc.py:cub`. With no task, `train` runs flowers."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config(task: str = "") -> ConfigDict:
    config = default_config()
    config.data.source = f"fgvc/{task or 'flowers'}"
    config.model.backbone = "vit_b16_in21k"
    return config
