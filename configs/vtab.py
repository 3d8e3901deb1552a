"""VTAB-1k: `--config=configs/vtab.py:dtd`. With no task, `train` runs eurosat."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config(task: str = "") -> ConfigDict:
    config = default_config()
    config.data.source = f"vtab/{task or 'eurosat'}"
    config.model.backbone = "vit_b16_in21k"
    return config
