"""The table of backbones that have a short name. Imports no JAX."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Published:
    shape: dict[str, Any]  # The fields of its `ViTSpec`, or with `windows` of its `SwinSpec`.
    licence: str
    hub: str = ""  # OWNER/NAME, with @REVISION where one has been checked.
    official: str = ""  # The authors' own file, which holds the same weights.
    small_crops: bool = False  # It was also trained on small images, so `auto` may choose them.


_VIT_S = {"width": 384, "depth": 12, "heads": 6, "mlp_width": 1536}
_VIT_B = {"width": 768, "depth": 12, "heads": 12, "mlp_width": 3072}
_DINOV2 = {"patch": 14, "layer_scale": True}
_REGISTERS = {"registers": 4, "antialias": True}

BACKBONES = {
    "vit_b16_in21k": Published(
        _VIT_B | {"patch": 16},
        "Apache-2.0",
        "google/vit-base-patch16-224-in21k@b4569560a39a0f1af58e3ddaf17facf20ab919b0",
        "https://storage.googleapis.com/vit_models/imagenet21k/ViT-B_16.npz",
    ),
    "mae_b16": Published(
        _VIT_B | {"patch": 16},
        "CC-BY-NC-4.0",
        "facebook/vit-mae-base@25b184bea5538bf5c4c852c79d221195fdd2778d",
        "https://dl.fbaipublicfiles.com/mae/pretrain/mae_pretrain_vit_base.pth",
    ),
    "moco_v3_b16": Published(
        _VIT_B | {"patch": 16},
        "CC-BY-NC-4.0",
        official="https://dl.fbaipublicfiles.com/moco-v3/vit-b-300ep/linear-vit-b-300ep.pth.tar",
    ),
    "swin_b_in22k": Published(
        {"width": 128, "depths": (2, 2, 18, 2), "heads": (4, 8, 16, 32), "windows": (7, 7, 7, 7)},
        "MIT",
        "timm/swin_base_patch4_window7_224.ms_in22k",
        "https://github.com/SwinTransformer/storage/releases/download/v1.0.0/"
        "swin_base_patch4_window7_224_22k.pth",
    ),
    "dinov2_s14": Published(
        _VIT_S | _DINOV2,
        "Apache-2.0",
        "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
        small_crops=True,
    ),
    "dinov2_b14": Published(
        _VIT_B | _DINOV2,
        "Apache-2.0",
        "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
        small_crops=True,
    ),
    "dinov2_reg_s14": Published(
        _VIT_S | _DINOV2 | _REGISTERS,
        "Apache-2.0",
        "facebook/dinov2-with-registers-small@0d9846e56b43a21fa46d7f3f5070f0506a5795a9",
        small_crops=True,
    ),
    "dinov2_reg_b14": Published(
        _VIT_B | _DINOV2 | _REGISTERS,
        "Apache-2.0",
        "facebook/dinov2-with-registers-base@a1d738ccfa7ae170945f210395d99dde8adb1805",
        small_crops=True,
    ),
    "siglip2_b16": Published(
        _VIT_B | {"patch": 16, "gelu": "tanh", "pooling": "attention"},
        "Apache-2.0",
        "google/siglip2-base-patch16-224@75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2",
    ),
}
