"""Two minutes on a laptop: the default recipe, on the handwritten digits of scikit-learn."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "demo/digits"
    config.recipe = "tuned"
    config.model.backbone = "dinov2_s14"  # The smaller download, on a GPU too.
    config.train.minutes = 2
    return config
