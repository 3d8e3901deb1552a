"""A pretrained backbone, loaded once per process."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.errors import UserError
from pib_jax.inputs import InputSpec, Size, sides, size_of
from pib_jax.models.operations import BlockOperations, Operations
from pib_jax.models.published import BACKBONES
from pib_jax.models.swin import SwinSpec
from pib_jax.models.tuning import Architecture, Tuning
from pib_jax.models.vit import ViTSpec
from pib_jax.models.weights import convert, locate
from pib_jax.models.weights.checkpoint import CheckpointFiles
from pib_jax.models.weights.families import PixelStatistics
from pib_jax.registry import CUSTOM_BACKBONES
from pib_jax.structs import Tree

_XLA_ALIGNMENT = 64  # Bytes.
_SMALL_CROP_SHAPES = [row.shape for row in BACKBONES.values() if row.small_crops]


class BackboneSpec(NamedTuple):
    """What a backbone takes and costs. For a short name, this is known without its weights."""

    architecture: Architecture
    operations: Callable[[Any, int], Operations]  # By image size and prompt length.

    @property
    def small_crops(self) -> bool:
        """Whether it is shaped like a published backbone that was also trained on small images."""
        return any(
            all(getattr(self.architecture, field, None) == value for field, value in shape.items())
            for shape in _SMALL_CROP_SHAPES
        )

    @property
    def is_vit(self) -> bool:
        """Only then can it be shortened, or take a rectangle."""
        return type(self.architecture) is ViTSpec

    @property
    def early_blocks(self) -> int:
        """Those that a patch probe reads, or 0 for all. Later ones tell less of local texture."""
        return self.architecture.depth // 2 * self.is_vit

    def check_input(self, input: InputSpec) -> None:
        patch, tile = self.architecture.patch, input.tile
        steps = [count * patch for count in input.tiles]
        pairs = [*zip(sides(input.size), steps, strict=True)]
        if input.tile_count > 1 and any(side % step for side, step in pairs):
            raise UserError(
                f"data.tile_size={input.tile_size} cuts {input.size} px into {input.tiles[0]} by "
                f"{input.tiles[1]} tiles, which are not whole {patch} px patches. Use a size such "
                f"as {size_of(*(max(side // step, 1) * step for side, step in pairs))}."
            )
        if not (tile.is_square or isinstance(self.architecture, ViTSpec)):
            raise UserError(
                f"Only a ViT takes a rectangle such as {tile.size}. Give this backbone a square "
                "data.image_size, or cut the image into squares with data.tile_size."
            )
        self.architecture.check_image_size(tile.size)

    def first(self, blocks: int) -> "BackboneSpec":
        """With only so many of its first blocks, or for 0 with all."""
        if blocks in (0, self.architecture.depth):
            return self
        if type(self.architecture) is not ViTSpec:
            raise UserError("model.blocks can shorten only a ViT. Leave it at 0.")
        if blocks > self.architecture.depth:
            raise UserError(
                f"model.blocks={blocks}, but the backbone has {self.architecture.depth} blocks."
            )
        shorter = dataclasses.replace(self.architecture, depth=blocks)
        return BackboneSpec(shorter, shorter.operations)


@dataclasses.dataclass(frozen=True, eq=False)
class Backbone:
    architecture: Architecture
    params: Tree  # float32 NumPy arrays; the large matrices are named "kernel".
    pixels: PixelStatistics | None  # Mean and standard deviation, of pixels in 0 to 1.
    licence: str = "unknown"
    fingerprint: str = ""
    # What the files left unsaid, as a sentence for each config key that would say it.
    guesses: Mapping[str, str] = dataclasses.field(default_factory=dict)
    departure: str = ""  # Why it is not the model that its files describe, if it is not.
    whole: "Backbone | None" = None  # If this is only its first blocks.

    def __post_init__(self) -> None:
        if self.whole is None:
            object.__setattr__(self, "params", jax.tree.map(_aligned, self.params))
        if not self.fingerprint:
            identity = convert.fingerprint(self.architecture, self.params)
            object.__setattr__(self, "fingerprint", identity)

    @property
    def spec(self) -> BackboneSpec:
        return BackboneSpec(self.architecture, self.operations)

    def first(self, blocks: int) -> "Backbone":
        """So many of the whole backbone's first blocks, or for 0 all. The fingerprint stays."""
        whole = self.whole or self
        architecture = whole.spec.first(blocks).architecture
        for known in (whole, self):
            if known.architecture == architecture:
                return known
        late = {f"block{index}" for index in range(blocks, whole.architecture.depth)}
        params = {name: layer for name, layer in whole.params.items() if name not in late}
        return dataclasses.replace(whole, architecture=architecture, params=params, whole=whole)

    def require_faithful(self) -> None:
        """For a new model. A stored run goes on with the backbone as it was trained on it."""
        if self.departure:
            raise UserError(self.departure)

    def params_for(self, input: InputSpec) -> Tree:
        return self.architecture.fit_image_size(self.params, input.tile.size)

    def operations(self, size: Size, prompts: int = 0) -> Operations:
        """The architecture's own count. Without one, every patch meets every matrix once."""
        if hasattr(self.architecture, "operations"):
            return self.architecture.operations(size, prompts)
        weights = sum(leaf.size for leaf in jax.tree.leaves(self.params) if leaf.ndim > 1)
        patches = max(InputSpec(size).pixels // self.architecture.patch**2, 1)
        return Operations(0, (BlockOperations(0, 2 * weights * patches, 0),))

    def pixel_statistics(self, mean: tuple[float, ...], std: tuple[float, ...]) -> PixelStatistics:
        """The checkpoint's own statistics, unless the config overrides them."""
        if self.pixels is None:
            if not (mean and std):
                raise UserError(
                    "The checkpoint does not say how its pixels were scaled. Set model.pixel_mean "
                    "and model.pixel_std: 0.5 and 0.5 for Google's ViT weights; 0.485,0.456,0.406 "
                    "and 0.229,0.224,0.225 for most others."
                )
            return _rgb(mean), _rgb(std)
        return _rgb(mean or self.pixels[0]), _rgb(std or self.pixels[1])


def _aligned(weights: np.ndarray) -> np.ndarray:
    """A copy that XLA's CPU code can use where it lies, so that the weights are held only once."""
    weights = np.asarray(weights)
    room = np.empty(weights.nbytes + _XLA_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _XLA_ALIGNMENT
    copy = room[start : start + weights.nbytes].view(weights.dtype).reshape(weights.shape)
    copy[...] = weights
    return copy


def _rgb(values: tuple[float, ...]) -> tuple[float, ...]:
    return values * 3 if len(values) == 1 else values


_IN_USE: weakref.WeakValueDictionary[tuple[object, ...], Backbone] = weakref.WeakValueDictionary()


def load_backbone(name: str, heads: int = 0) -> Backbone:
    """By short name, Hub id or path. Models that use the same files share one copy."""
    if name in CUSTOM_BACKBONES:
        return CUSTOM_BACKBONES[name]()
    files = CheckpointFiles.at(locate.locate(name))
    stated = files.config.get("pretrained_cfg", {}).get("license", "unknown")
    licence = BACKBONES[name].licence if name in BACKBONES else stated
    key = (convert.cache_key(files, heads), licence, files.has_adapter)
    backbone = _IN_USE.get(key)
    if backbone is None:
        (architecture, params, pixels, guesses), identity = convert.convert(files, heads)
        about = licence, identity, guesses, convert.departure(files, architecture)
        backbone = _IN_USE[key] = Backbone(architecture, params, pixels, *about)
    return backbone


def published_architecture(name: str) -> ViTSpec | SwinSpec:
    """What lies behind a short name, known without its weights."""
    shape = BACKBONES[name].shape
    return SwinSpec(**shape) if "windows" in shape else ViTSpec(**shape)


def spec_of(name: str, heads: int = 0) -> BackboneSpec:
    if name not in BACKBONES or name in CUSTOM_BACKBONES:
        return load_backbone(name, heads).spec
    architecture = published_architecture(name)
    return BackboneSpec(architecture, architecture.operations)


def random_backbone(architecture: Architecture, image_size: Size, seed: int = 0) -> Backbone:
    """Random weights of a plausible scale, for measuring speed without a download."""
    architecture.check_image_size(image_size)
    images = jax.ShapeDtypeStruct((1, *InputSpec(image_size).shape), jnp.float32)
    shapes = jax.eval_shape(architecture.module(Tuning()).init, jax.random.key(0), images)
    rng = np.random.default_rng(seed)

    def draw(path: tuple[jax.tree_util.DictKey, ...], leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = str(path[-1].key)
        spread = leaf.shape[0] ** -0.5 if name == "kernel" else 0.1
        centre = np.float32(name.startswith("scale"))
        return rng.standard_normal(leaf.shape, np.float32) * np.float32(spread) + centre

    params = jax.tree.map_with_path(draw, shapes["params"])
    return Backbone(architecture, params, ((0.5,) * 3, (0.5,) * 3))
