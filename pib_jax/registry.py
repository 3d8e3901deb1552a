"""The parts that a config names. The module of each kind enters the built-in ones as it is
imported, and `pib_jax.extend` then enters a user's, in their place if the name is taken."""

from typing import Any

from pib_jax.errors import UserError, unknown_choice


class Registry(dict[str, Any]):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, name: str) -> Any:
        problem = unknown_choice(self.kind, name, self)
        raise UserError(f"{problem} If it is your own, pass its file as --extension=FILE.")


PEFT = Registry("PEFT method")  # `Peft` classes, in the order in which they apply at a site.
PROMPT_TRANSFORMS = Registry("model.prompt_transform")  # `PromptTransform` classes.
HEADS = Registry("model.head_type")  # `Head` classes.
RULES = Registry("training rule")  # Classes with some of `train.rules.HOOKS`.
REGULARISERS = Registry("regulariser")  # `Regulariser` records.
OUTPUT_LOSSES = Registry("loss term")  # From a `ForwardPass` to a value for each image.
CUSTOM_BACKBONES = Registry("model.backbone")  # Functions that return a `Backbone`.
