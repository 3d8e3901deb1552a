"""The models that a run may choose among, from the costliest down."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pib_jax.config.presets import Settings
from pib_jax.errors import UserError
from pib_jax.inputs import Size
from pib_jax.models.backbone import BackboneSpec
from pib_jax.plan.shapes import side_of

BACKBONES = ("dinov2_b14", "dinov2_s14")  # The largest first. Both are under Apache-2.0.
_LARGE, _SMALL = (224, 168, 140, 112), (112, 84, 56)  # Multiples of DINOv2's patch.
_SEARCHED_SIZES = range(32, 1025)  # For a backbone that cannot take 224 px.
# The epochs that a model needs. A task that the late blocks know needs few, and wants pixels.
_EPOCHS_WHOLE, _EPOCHS_HALVED, _PIXELS_PER_EPOCH = 20, 12, 84
_BY_BLOCK = ("model.prompt_layers", "model.prompt_depth", "model.prompt_lengths")


class ModelSize(NamedTuple):
    backbone: str
    image_size: Size  # Unless the user set it, that of a square with its budget of patches.
    blocks: int  # 0 is all.
    wanted_epochs: float

    def settings(self) -> Settings:
        return {
            "model.backbone": self.backbone,
            "data.image_size": self.image_size,
            "model.blocks": self.blocks,
            "model.mean_token": bool(self.blocks),  # A middle block's class token knows little.
        }


def for_tuning(
    given: Settings,
    backbones: Mapping[str, BackboneSpec],
    late_blocks_help: bool,
    large: Sequence[int] = _LARGE,
    small: Sequence[int] = _SMALL,
) -> list[ModelSize]:
    """`backbones` has the largest first. What the user has set is the same in every one."""
    *larger, (name, smallest) = backbones.items()
    size, blocks = given.get("data.image_size"), given.get("model.blocks", 0)

    def model(name: str, size: Size, blocks: int, epochs: float) -> ModelSize:
        return ModelSize(
            name, size, blocks, side_of(size) / _PIXELS_PER_EPOCH if late_blocks_help else epochs
        )

    models = [model(other, size or _usual_size(b), blocks, _EPOCHS_WHOLE) for other, b in larger]
    if not smallest.small_crops:
        return [*models, model(name, size or _usual_size(smallest), blocks, _EPOCHS_WHOLE)]
    models += [model(name, side, blocks, _EPOCHS_WHOLE) for side in ((size,) if size else large)]
    if not (late_blocks_help or "model.blocks" in given or _names_blocks(given)):
        blocks = smallest.architecture.depth // 2
    return models + [model(name, s, blocks, _EPOCHS_HALVED) for s in ((size,) if size else small)]


def for_probe(given: Settings, backbones: Mapping[str, BackboneSpec]) -> list[ModelSize]:
    """With no steps to trade against, a probe can take any size."""
    patch = [*backbones.values()][-1].architecture.patch
    return for_tuning(given, backbones, True, range(_LARGE[0], _SMALL[-1], -patch), _SMALL[-1:])


def _usual_size(backbone: BackboneSpec) -> int:
    """224 px, or the nearest that the backbone takes."""
    for size in sorted(_SEARCHED_SIZES, key=lambda size: abs(size - _LARGE[0])):
        try:
            backbone.architecture.check_image_size(size)
        except UserError:
            continue
        return size
    return _LARGE[0]


def _names_blocks(given: Settings) -> bool:
    """Whether some setting counts on the backbone's own number of blocks."""
    by_depth = (v for k, v in given.items() if k.startswith("loss.") and k != "loss.terms")
    listed = any(isinstance(values, tuple) and len(values) > 2 for values in by_depth)
    return listed or any(given[name] for name in _BY_BLOCK)
