"""How each candidate sees the photos: their shape and tiles, and the two probes' own sizes."""

import dataclasses
from collections.abc import Mapping

from pib_jax.config.presets import Settings, patch_view
from pib_jax.inputs import Size
from pib_jax.models.backbone import BackboneSpec
from pib_jax.plan import cost, models, shapes
from pib_jax.plan.cost import Machine, Sizes
from pib_jax.plan.models import ModelSize
from pib_jax.plan.shapes import Photos, side_of

MUCH_LARGER = 1.5
SQUEEZED = 0.92  # A rectangle may fall this far short of its square's side.
SIDE_SHARE = 0.04  # Of the time, for each small job, such as the feature bank.
_PROBE_SHARE = 0.2  # For a probe on larger images than the tuned model's.
_PATCH_SHARE = 0.35  # For a patch probe, where small details decide.
# A patch probe's sides, in patches. Beyond the middle ones, a larger backbone may come first.
_PATCH_SIDES, _AMPLE_SIDE, _SURVEYED_SIDE = (96, 64, 48, 40, 32, 28, 24, 21, 18, 16, 14, 12), 21, 16


@dataclasses.dataclass(frozen=True)
class Views:
    given: Settings
    photos: Photos
    sizes: Sizes
    machine: Machine
    backbones: Mapping[str, BackboneSpec]  # The smallest last.
    details: bool  # Whether small ones decide.

    def tile_size(self, backbone: str) -> int:
        spec = self.backbones[backbone]
        usual = shapes.TILE_PATCHES * spec.architecture.patch * spec.is_vit
        return int(self.given.get("data.tile_size", usual))

    def shaped(self, size: Size, backbone: str) -> Size:
        """Only a ViT takes a rectangle, and only squares are cropped."""
        spec, crops = self.backbones[backbone], self.given.get("data.augment") in ("crop", "rrc")
        if "data.image_size" in self.given or not spec.is_vit:
            return size
        tallness = 1.0 if crops else self.photos.tallness
        return shapes.shaped(int(size), tallness, spec.architecture.patch, self.tile_size(backbone))

    def of_probes(self, tuned: ModelSize) -> Settings:
        patches = self._patch_probe(tuned.backbone, _PATCH_SHARE * self.details)
        return {"train.probe_size": self._probe_size(tuned), "train.patch_probe": patches}

    def patch_survey(self, usual: Settings) -> Settings | None:
        """How to look for small details. It is not worth it if the `usual` plan has a patch probe
        anyway, or if the photos have few more pixels than the model would get."""
        name, smallest = [*self.backbones.items()][-1]
        side = _SURVEYED_SIDE * smallest.architecture.patch
        if usual["train.patch_probe"] or not self._patch_probe(name, _PATCH_SHARE):
            return None
        if self.photos.side < 0.9 * side:
            return None
        view = {"model.backbone": name, "data.tile_size": self.tile_size(name)}
        return view | {"train.patch_probe": self.shaped(side, name)}

    def see_details(self, settings: Settings) -> bool:
        """Where they decide, a larger backbone must not cost the patch probe its pixels."""
        if not self.details:
            return True
        name, smallest = [*self.backbones.items()][-1]
        best = side_of(self._patch_probe(name, _PATCH_SHARE))
        ample = SQUEEZED * _AMPLE_SIDE * smallest.architecture.patch
        return side_of(settings["train.patch_probe"]) >= min(best, ample)

    def _seconds(self, share: float) -> float:
        return share * 60 * float(self.given["train.minutes"])

    def _patch_probe(self, backbone: str, share: float) -> Size:
        """The largest size within this share of the time, and within the photos' own.

        With no share, it takes a small job's only if that gives it ample pixels.
        """
        given, spec = self.given, self.backbones[backbone]
        wanted = spec.is_vit and given["train.probe"] and given["train.keep_probe"]
        shaping = given.keys() & {"data.image_size", "model.blocks", "train.patch_probe"}
        if shaping or not wanted or given["model.patch_head"] or given["model.head_type"]:
            return 0
        patch, images = spec.architecture.patch, sum(self.sizes)
        possible = [side for side in _PATCH_SIDES if side * patch <= self.photos.side]
        for side in (s for s in possible if share or s >= min(_AMPLE_SIDE, possible[0])):
            view: Settings = {"data.tile_size": self.tile_size(backbone)}
            view |= {"train.patch_probe": (size := self.shaped(side * patch, backbone))}
            seconds = cost.patch_probe_seconds(view, images, spec, self.machine)
            values = images * cost.patch_values(given | view | patch_view(view, 0), spec)
            if seconds <= self._seconds(share or SIDE_SHARE) and values <= cost.MOST_PATCH_VALUES:
                return size
        return 0

    def _probe_size(self, tuned: ModelSize) -> Size:
        """Folds shrink the tuned model but not the probe, which may then win by its pixels."""
        given, backbone = self.given, self.backbones[tuned.backbone]
        wanted = (
            given.get("data.cross_validate") and given["train.probe"] and given["train.keep_probe"]
        )
        if not wanted or given.keys() & {"data.image_size", "model.blocks", "model.mean_token"}:
            return 0
        for model in models.for_probe(given, {tuned.backbone: backbone}):
            view: Settings = {"data.tile_size": self.tile_size(tuned.backbone)}
            view |= {"train.probe_size": (size := self.shaped(model.image_size, tuned.backbone))}
            each = cost.probe_seconds(view, backbone, self.machine)
            if self.sizes.train * each <= self._seconds(_PROBE_SHARE):
                larger = side_of(model.image_size) >= MUCH_LARGER * side_of(tuned.image_size)
                return size if larger else 0
        return 0
