"""HTA: `--config=configs/hta.py:gtsrb`. With no task, `train` runs dtd."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config(task: str = "") -> ConfigDict:
    config = default_config()
    config.data.source = f"hta/{task or 'dtd'}"
    config.model.backbone = "vit_b16_in21k"
    return config
