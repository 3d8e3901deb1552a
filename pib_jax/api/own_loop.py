"""A backbone for a training loop of the user's own."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np

from pib_jax.api.runs import named_in_full
from pib_jax.data.given import PathLike
from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.models.backbone import load_backbone
from pib_jax.models.kernels import Kernels
from pib_jax.pipeline.model import build_engine
from pib_jax.pipeline.request import run_config
from pib_jax.structs import Tree
from pib_jax.train.initial import prompt_rng, random_prompts


class Pretrained(NamedTuple):
    """`module.apply(variables, normalise(pixels))` gives the features and each block's state."""

    module: nn.Module
    variables: Tree  # `params`, and any `prompts` and `peft` weights, in NumPy.
    normalise: Callable[[Any], Any]  # For pixels from 0 to 255.


def pretrained(backbone: PathLike, *, fast_kernels: bool = False, **settings: Any) -> Pretrained:
    """A pretrained Flax module with fresh prompts, for a training loop of your own.

    It returns `(module, variables, normalise)`.

    Args:
        backbone: A short name, a Hub id or a path.
        fast_kernels: Takes the kernels that `fit` trains with. They have no forward mode, so
            `jax.jvp` fails on them.
        settings: Config keys, as for `fit`. Those that shape the model count, such as `method`,
            `image_size`, `prompt_length`, `precision` and `seed`. The recipe is `paper`.
    """
    given = named_in_full(settings)
    config = run_config(
        {**given, "model.backbone": os.fspath(backbone), "data.source": "demo/digits"}
    )
    from_data = config.model.prompt_init in ("patches", "blends") or config.train.rules
    if from_data or set(config.auto) - {"train.rate_scale.head"}:
        raise UserError("`pretrained` has no data to choose settings by, or to start prompts from.")
    if config.data.tile_size:
        raise UserError("`pretrained` gives the backbone alone, which cuts no tiles.")
    devices, loaded = Devices.choose(1), load_backbone(config.model.backbone, config.model.heads)
    loaded.require_faithful()
    loaded = loaded.first(config.model.blocks)
    model = build_engine(config, loaded, 2, devices).model
    if not fast_kernels:
        chosen = model.tuning.kernels
        model = model.using(Kernels(chosen.dtype, remat=chosen.remat, reference=True))
    trainable = model.init(config.seed)
    if slots := model.prompt_slots():
        prompts = random_prompts(model, slots, config.model.prompt_init, prompt_rng(config.seed))
        trainable = model.with_prompts(trainable, prompts, config.seed)
    trainable.pop("pretrained", None)
    params = loaded.params_for(model.input)
    variables = jax.tree.map(np.array, model.variables(params, trainable))
    return Pretrained(loaded.architecture.module(model.tuning), variables, model.normalise)
