"""From a short name, a Hub id or a path to files on this machine. Imports no JAX."""

import contextlib
import dataclasses
import re
import shlex
from pathlib import Path

from pib_jax.errors import UserError, unknown_choice
from pib_jax.storage import cache_dir, read_json

_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?")
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
CONFIG_FILES = ("config.json", "preprocessor_config.json")
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".tar", ".ckpt", ".npz")


@dataclasses.dataclass(frozen=True)
class Published:
    licence: str
    hub: str = ""  # OWNER/NAME, with @REVISION where one has been checked.
    official: str = ""  # The authors' own file, which holds the same weights.


BACKBONES = {
    "vit_b16_in21k": Published(
        "Apache-2.0",
        "google/vit-base-patch16-224-in21k@b4569560a39a0f1af58e3ddaf17facf20ab919b0",
        "https://storage.googleapis.com/vit_models/imagenet21k/ViT-B_16.npz",
    ),
    "mae_b16": Published(
        "CC-BY-NC-4.0",
        "facebook/vit-mae-base@25b184bea5538bf5c4c852c79d221195fdd2778d",
        "https://dl.fbaipublicfiles.com/mae/pretrain/mae_pretrain_vit_base.pth",
    ),
    "moco_v3_b16": Published(
        "CC-BY-NC-4.0",
        official="https://dl.fbaipublicfiles.com/moco-v3/vit-b-300ep/linear-vit-b-300ep.pth.tar",
    ),
    "swin_b_in22k": Published(
        "MIT",
        "timm/swin_base_patch4_window7_224.ms_in22k",
        "https://github.com/SwinTransformer/storage/releases/download/v1.0.0/"
        "swin_base_patch4_window7_224_22k.pth",
    ),
    "dinov2_s14": Published(
        "Apache-2.0", "facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056"
    ),
    "dinov2_b14": Published(
        "Apache-2.0", "facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415"
    ),
}


def is_path(name: str) -> bool:
    """Whether `name` means a file or folder. A short name wins over a folder of that name."""
    return name not in BACKBONES and Path(name).expanduser().exists()


def locate(name: str, download: bool = True) -> Path:
    """The checkpoint's file or folder, downloaded from the Hub if need be."""
    if is_path(name):
        return Path(name).expanduser()
    if name in BACKBONES:
        return _published(name, BACKBONES[name], download)
    if _HUB_ID.fullmatch(name) and not name.endswith(SUFFIXES) and not Path(name).parent.is_dir():
        remedy = "Check the id and the network, or give a local folder instead."
        return _from_hub(name, remedy, download)
    if "/" in name or name.endswith(SUFFIXES):
        raise UserError(f"model.backbone: there is no file or folder {name}.")
    raise UserError(
        f"{unknown_choice('model.backbone', name, BACKBONES)} Or give a Hub id or a path."
    )


def shard_names(index: Path) -> list[str]:
    return sorted({Path(name).name for name in read_json(index).get("weight_map", {}).values()})


def _published(name: str, row: Published, download: bool) -> Path:
    # The Hub's copy comes first: its LayerNorm epsilon can differ, and runs were trained with it.
    if row.hub and (cached := _snapshot(row.hub, offline=True)):
        return cached
    remedy = "Check the network, or copy that folder here and set model.backbone to its path."
    if row.official:
        saved = cache_dir("downloads") / row.official.rsplit("/", 1)[1]
        if saved.is_file():
            return saved
        fetch = shlex.join(["curl", "-fL", "--create-dirs", "-o", str(saved), row.official])
        remedy = f"Fetch the authors' file ({row.licence}), then run this again:\n  {fetch}"
    if not row.hub:
        raise UserError(f"The weights of {name} are not on the Hugging Face Hub. {remedy}")
    return _from_hub(row.hub, remedy, download)


def _from_hub(hub_id: str, remedy: str, download: bool) -> Path:
    """What is already on disk needs no network, unless its pixel statistics may be missing."""
    repo, cached = hub_id.partition("@")[0], _snapshot(hub_id, offline=True)
    whole = cached and (repo.startswith("timm/") or (cached / "preprocessor_config.json").exists())
    if cached and (whole or not download):
        return cached
    if not download:
        raise UserError(f"{repo} has yet to be downloaded from the Hugging Face Hub.")
    try:
        folder = _snapshot(hub_id, offline=False)
    except Exception as error:  # The client's errors share no base across its versions.
        if cached:
            return cached
        cause = (str(error) or repr(error)).splitlines()[0][:160]
        raise UserError(
            f"Cannot download {repo} from the Hugging Face Hub ({cause}). {remedy}"
        ) from None
    if folder is None:
        raise UserError(f"{repo} on the Hugging Face Hub holds no weights that pib_jax reads.")
    return folder


def _snapshot(hub_id: str, offline: bool) -> Path | None:
    import huggingface_hub

    repo, _, revision = hub_id.partition("@")
    for weights in ("model*.safetensors*", "pytorch_model.bin"):  # A pickle is the last resort.
        with contextlib.suppress(*[Exception] if offline else []):
            folder = Path(
                huggingface_hub.snapshot_download(
                    repo,
                    revision=revision or None,
                    allow_patterns=[*CONFIG_FILES, weights],
                    local_files_only=offline,
                )
            )
            if (folder / "config.json").exists() and any(folder.glob(weights)):
                return folder
    return None
