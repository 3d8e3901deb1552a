"""Adds a loss, a PEFT method, a kind of prompt, a head, a training rule or a backbone of your own.

Call these at the top of a config file, or of a file given as `--extension=FILE`. Your part takes
the place of a built-in one of its name, also of one that a later release adds. The exception is a
loss term, which cannot take the name of one of PIB's three or of a field in `metrics.jsonl`.

A `kind` is a frozen dataclass. Its fields need defaults, and become the keys `peft.NAME.FIELD`.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array

from pib_jax.config.extensions import OWN_NAMES, SOURCES, SourceFile
from pib_jax.config.files import run_file
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import (
    METHODS,
    beside_prompts,
    with_transformed_prompts,
    without_prompts,
)
from pib_jax.config.values import Key
from pib_jax.errors import UserError, unknown_choice
from pib_jax.losses.terms import Regulariser
from pib_jax.losses.total import PIB_TERMS
from pib_jax.models.backbone import Backbone, random_backbone
from pib_jax.models.peft import SITES
from pib_jax.models.published import BACKBONES
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.registry import (
    CUSTOM_BACKBONES,
    HEADS,
    OUTPUT_LOSSES,
    PEFT,
    PROMPT_TRANSFORMS,
    REGULARISERS,
    RULES,
)
from pib_jax.store.tracking import CALLBACKS, Callback
from pib_jax.structs import Batch, Context, ForwardPass, GateStep, LayerState
from pib_jax.train.metrics import LOGGED
from pib_jax.train.rules import HOOKS

__all__ = [
    "Backbone",
    "Batch",
    "Context",
    "ForwardPass",
    "GateStep",
    "LayerState",
    "SwinSpec",
    "Tuning",
    "ViTSpec",
    "add_backbone",
    "add_callback",
    "add_head",
    "add_loss",
    "add_method",
    "add_peft",
    "add_prompt_transform",
    "add_regulariser",
    "add_rule",
    "load",
    "random_backbone",
]


def load(path: Path | str) -> None:
    """Runs an extension file. A stored run never does this by itself."""
    if not Path(path).is_file():
        raise UserError(f"There is no extension file {path}.")
    run_file(Path(path))


def add_regulariser(
    name: str,
    measure: Callable[[LayerState], Array],
    reduce: Callable[[Array, Array], Array] = lambda rows, labels: rows.mean(),
    *,
    weight: float | Sequence[float] = 0.01,
    normalise: bool = True,
) -> None:
    """Makes `name` a value of `loss.terms`, weighted by the new key `loss.weights.NAME`.

    `measure(layer)` gets a block's `tokens`, `[B, N, D]`, and `pooled`, `[B, D]`, on each device,
    and gives one row per image. `reduce(rows, labels)` gets the rows of the whole batch, and gives
    the layer's penalty; the default is their mean. That is divided by its mean size over the
    layers, unless `normalise=False`. It is ramped and logged like PIB's own terms, but the gates do
    not route it.
    """
    _register(name)
    _add_weight(name, Key((0.0,), f"The weight of {name}, by depth", least=0), weight)
    OUTPUT_LOSSES.pop(name, None)
    REGULARISERS[name] = Regulariser(measure, reduce, normalise)


def add_loss(name: str, loss: Callable[[ForwardPass], Array], *, weight: float = 1.0) -> None:
    """Makes `name` a value of `loss.terms`, weighted by the new key `loss.weights.NAME`.

    `loss(forward)` gives one value per image. It gets one device's `logits`, `features`, `labels`
    and `images` (0 to 255). `forward.again(images=None, training=True)` calls the model once more,
    with new noise or with none. For several labels a label is a row of 0, 1 and NaN, and a number
    is standardised. The mean is multiplied by the weight, `loss.strength` and the ramp, and is not
    normalised.
    """
    _register(name)
    _add_weight(name, Key(0.0, f"The weight of {name}", least=0), weight)
    REGULARISERS.pop(name, None)
    OUTPUT_LOSSES[name] = loss


def add_peft(name: str, kind: type) -> None:
    """Makes `name` a `method` and a value of `model.peft`.

    `kind` lists its `sites`. Its `init(key, inputs, outputs)` gets a site's widths, and returns the
    float32 weights. Its `apply(weights, x, y, dtype)` gets the site's input and output for one
    image, as `[tokens, channels]`, and returns the new output. The sites are:

    - `qkv`, `proj`, `fc1`, `fc2`: a linear layer. `qkv` has queries, keys and values side by side.
    - `norm1`, `norm2` and the final `norm`: a LayerNorm.
    - `attention`, `mlp`: a whole branch, from after its norm to before LayerScale, drop-path and
      the residual sum.
    - `stream`: the residual stream as it leaves a block, as both `x` and `y`.
    - `prompts`: from the tokens that enter a block to its deep prompts. Only a method with this
      site trains beside prompts by default.
    - `patch_embed`: from the patches' pixels to their embeddings. Swin also has `patch_proj` and
      `merge_norm`.

    Deep prompts pass through `norm1` and `qkv` in a call of their own. An `apply` with an argument
    named `context` also gets:

    - `training`, `key`: in training, a random key for this image, step, block and site.
    - `site`, `block`, `blocks`: the site's name, the block's number from 0, and the depth. The
      numbers may be traced.
    - `matmul(x, kernel)`: a product in the run's precision, forward and backward.
    - `frozen`: at the four linear layers, the frozen `kernel`, as `[inputs, outputs]`, and `bias`.
    - `grid`, `patches`: the patches' rows and columns, and their slice of the tokens. For deep
      prompts the grid is `(0, 0)`.
    - `shared`: what the method's `init_shared(key, width)` returned, if it has one. All blocks of
      that width share these weights.

    Two class attributes make a method faster. `draws_noise = False` says that it needs no key.
    `tokenwise = True` says that it treats each token alone, so it may get a whole batch's rows at
    once; on a method that mixes tokens, that gives wrong results.
    """
    _register(name)
    default = _with_defaults(kind)
    for site in default.sites:
        if site not in SITES:
            raise unknown_choice("site", site, SITES)
    _add_kind(PEFT, name, kind)
    METHODS[name] = (beside_prompts if "prompts" in default.sites else without_prompts)(name)


def add_prompt_transform(name: str, kind: type) -> None:
    """Makes `name` a `method` and a value of `model.prompt_transform`.

    `kind.init(key, prompts)` turns the starting prompts, a list with an `[M, D]` for each prompted
    block, into weights. `kind.apply(weights)` gives such a list back.
    """
    _register(name)
    _add_kind(PROMPT_TRANSFORMS, name, kind)
    METHODS[name] = with_transformed_prompts(name)


def add_head(name: str, kind: type) -> None:
    """Makes `name` a value of `model.head_type`.

    `kind.init(key, features, outputs)` gives its weights, and `kind.apply(weights, features)` gives
    one image's logits. `train.centre_head`, `train.solve_head` and `model.head_init=probe` need the
    linear head, so they are off.
    """
    _register(name)
    _add_kind(HEADS, name, kind)


def add_rule(name: str, kind: type) -> None:
    """Makes `name` a value of `train.rules`.

    Each public method of `kind` takes over one part of training:

    - `change_batch(key, images, targets)` gets the whole batch of all devices, as float32 pixels
      from 0 to 255 and a probability for each class. It returns new ones of the same shapes.
    - `task_loss(logits, targets)` returns a loss for each image, in place of cross-entropy.
    - `optimiser(rate, weight_decay)` returns an optax transformation for one partition. Both
      numbers may be traced.
    - `schedule(step, steps)` returns the share of `train.learning_rate`.
    - `average(mean, weights, step)` returns a new average of the weights, which is what is
      validated, kept and exported.
    - `start_prompts(tokens, length, rng)` gets the `[images, patches, width]` that enter one block
      for 32 training images, and returns its `[length, width]` prompts.
    - `gate_loss(step)` gets a `GateStep`, and returns the loss that trains the gates.
    - `divisors(untuned)` gets each regulariser's `[batches, layers]` values in the bare backbone,
      and returns what to divide each by.

    Rules change the batch in the order of `train.rules`. Each other method may come from only one
    rule. The first two need classes or grades. Only the task loss sees mixed targets; the other
    terms get each row's original label, so let that image keep the larger share.
    """
    _register(name)
    methods = [m for m in dir(kind) if callable(getattr(kind, m)) and not m.startswith("_")]
    for method in methods or ["none"]:
        if method not in HOOKS:  # A misspelt one would silently do nothing.
            raise unknown_choice(f"method of {kind.__name__}", method, HOOKS)
    _add_kind(RULES, name, kind)


def add_backbone(name: str, build: Callable[[], Backbone]) -> None:
    """Makes `name` a value of `model.backbone`. `build` is called once, when a run needs it.

    `build()` returns `Backbone(architecture, params, (mean, std), licence)`. The architecture is a
    `ViTSpec`, a `SwinSpec`, or a frozen dataclass with these members, which is given only square
    images:

    - `depth`, `patch`: the number of blocks, and the patch size in pixels.
    - `check_image_size(size)` raises `UserError` for a size that it cannot take.
    - `fit_image_size(params, size)` gives the frozen weights for that size.
    - `module(tuning)` gives a Flax module from `(images, rng_keys, pooled_only)` to the features
      and a `LayerState` for each block. `tuning` has the `prompt_lengths` of the blocks, and the
      `dtype` of the products.

    The module keeps its frozen weights in `params`, with the matrices named `kernel`; its prompts
    in the collection `prompts`, at `block{i}/tokens`; and any other trained weights in `peft`. For
    prompts that start from patches, each block sows its `input` tokens. `tuned` sets the head's
    rate from `params["norm"]["scale"]`, and plans as if every patch met every matrix once.
    """
    _register(name)
    BACKBONES.pop(name, None)
    CUSTOM_BACKBONES[name] = functools.cache(build)


def add_method(name: str, settings: Mapping[str, Any]) -> None:
    """Makes `name` a `method`: a named set of other keys, such as `{"loss.terms": (...)}`."""
    _register(name)
    METHODS[name] = {key: check_setting(key, value) for key, value in settings.items()}


def add_callback(name: str, callback: Callback) -> None:
    """Has every run call it after each epoch, with its row of `metrics.jsonl` and `workdir`.

    After a kill, it may get an epoch again.
    """
    CALLBACKS[name] = callback


def _add_weight(name: str, key: Key, weight: Any) -> None:
    if name in LOGGED:
        raise UserError(f"metrics.jsonl has a field {name!r} of its own. Choose another name.")
    if name in PIB_TERMS:
        raise UserError(f"The gates and the path penalty rest on {name!r}. Choose another name.")
    KEYS[f"loss.weights.{name}"] = dataclasses.replace(key, default=key.check("weight", weight))


def _with_defaults(kind: type) -> Any:
    if not dataclasses.is_dataclass(kind) or kind.__hash__ is None:
        raise UserError(f"Declare {kind.__name__} with @dataclasses.dataclass(frozen=True).")
    return kind()


def _add_kind(table: dict[str, Any], name: str, kind: type) -> None:
    """A name has one set of keys, so it is of one kind."""
    _add_fields(name, _with_defaults(kind))
    for other in (PEFT, PROMPT_TRANSFORMS, HEADS, RULES):
        if other is not table:
            other.pop(name, None)
    table[name] = kind


def _add_fields(name: str, default: Any) -> None:
    """As the keys `peft.NAME.*`, in place of any that there were."""
    keys = {}
    for field in dataclasses.fields(default):
        value = getattr(default, field.name)
        sample = value[0] if isinstance(value, tuple) and value else value
        if type(sample) not in (bool, int, float, str):
            owner = type(default).__name__
            raise UserError(
                f"{owner}.{field.name} must default to a number, text or a tuple of those."
            )
        keys[f"peft.{name}.{field.name}"] = Key(value, f"A setting of {name}")
    for old in [key for key in KEYS if key.startswith(f"peft.{name}.")]:
        del KEYS[old]
    KEYS.update(keys)


def _register(name: str) -> None:
    """Checks the name, and notes which file called the `add_` function, for a run to keep."""
    if not name.isidentifier():
        raise UserError(f"{name!r} is not an identifier. Choose another name.")
    path = Path(sys._getframe(2).f_code.co_filename)
    OWN_NAMES[name] = None
    SOURCES.pop(name, None)
    if path.is_file():
        SOURCES[name] = SourceFile(path.absolute(), path.read_bytes())
