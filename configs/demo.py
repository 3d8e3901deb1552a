"""A few minutes on a laptop: handwritten digits that come with scikit-learn."""

from ml_collections import ConfigDict

from pib_jax.config import default_config


def get_config() -> ConfigDict:
    config = default_config()
    config.data.source = "demo/digits"
    config.data.image_size = 56
    config.data.augment = "none"  # A mirrored digit is not the same digit.
    config.model.backbone = "dinov2_s14"
    config.train.epochs = 4
    config.train.batch_size = 32
    config.train.learning_rate = 0.01
    return config
