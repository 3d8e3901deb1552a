"""The choices of a diagnosis. Imports no JAX."""

import dataclasses
from pathlib import Path
from typing import Any

from pib_jax import outputs
from pib_jax.config.keys import check_setting
from pib_jax.config.values import Key, TableKey

FILES = (
    *("report.html", "layers.csv", "reference.csv", "robustness.csv", "thirds.csv", "thirds.tex"),
    outputs.FIGURES,
)


@dataclasses.dataclass
class Options:
    split: str | None = None  # By default test, or val for runs without a test score.
    images: int = 0  # 0 is the whole split.
    train_images: int = 5000  # For the class means; 0 is all.
    robustness_images: int = 256  # 0 leaves robustness out.
    seed: int = 0
    batch_size: int = 32
    devices: int = 0
    precision: str = "float32"
    backbone: str | None = None  # These three are for what has moved since training.
    data: str | None = None
    root: str | None = None
    layers: Any = ()  # The blocks of the attention figures, from 1.
    labels: Any = ""  # For the figures and tables, by the name of a series.

    def __post_init__(self) -> None:
        for name in (field.name for field in dataclasses.fields(self) if field.type is int):
            key = Key(0, "", least=int(name == "batch_size"))
            setattr(self, name, key.check(f"--{name}", getattr(self, name)))
        self.layers = Key((), "", item=int, least=1).check("--layers", self.layers)
        labels = TableKey("", "").check("--labels", self.labels)
        self.labels = {series: str(label) for series, label in labels.items()}

    def overrides(self) -> dict[str, Any]:
        given = {
            "train.batch_size": self.batch_size,
            "train.devices": self.devices,
            "train.precision": self.precision,
            "model.backbone": self.backbone,
            "data.root": self.root,
        }
        return {name: check_setting(name, v) for name, v in given.items() if v is not None}

    @staticmethod
    def check_output(output: Path) -> None:
        outputs.check(output, *FILES)
