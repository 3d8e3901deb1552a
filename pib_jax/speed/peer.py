"""The PyTorch baselines on timm's ViT: routed PIB with concatenated prompts, and peft's LoRA."""

from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional

from pib_jax.config.keys import KEYS
from pib_jax.engine.runtime import peak_host_memory_mb
from pib_jax.errors import UserError
from pib_jax.speed.cases import CLASSES, Case

EPS = 1e-8
_LORA_LAYERS = r"blocks\.\d+\.(attn\.(qkv|proj)|mlp\.fc[12])"


class PromptedViT(nn.Module):
    def __init__(self, backbone: Any, prompt_length: int, classes: int) -> None:
        super().__init__()
        depth, width = len(backbone.blocks), backbone.embed_dim
        self.backbone = backbone.requires_grad_(False).eval()
        self.prompts = nn.Parameter(0.02 * torch.randn(depth, prompt_length, width))
        self.head = nn.Linear(width, classes)
        self.gates = nn.Parameter(torch.zeros(depth))

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        x = self.backbone._pos_embed(self.backbone.patch_embed(_scaled(pixels)))
        count, layers = x.shape[1], []
        for block, prompts in zip(self.backbone.blocks, self.prompts, strict=True):
            x = block(torch.cat([x, prompts.expand(len(x), -1, -1)], dim=1))[:, :count]
            layers.append(x)
        return self.head(self.backbone.norm(x[:, 0])), layers

    def loss(self, logits: Tensor, layers: list[Tensor], labels: Tensor) -> Tensor:
        return routed_loss(logits, layers, labels, self.gates)


class LoraViT(nn.Module):
    """LoRA where the `tuned` recipe has it. With no prompts or regularisers, it does less work."""

    def __init__(self, backbone: Any, classes: int, merged: bool) -> None:
        import peft

        super().__init__()
        sites = peft.LoraConfig(r=KEYS["peft.lora.rank"].default, target_modules=_LORA_LAYERS)
        self.head, lora = (
            nn.Linear(backbone.embed_dim, classes),
            peft.get_peft_model(backbone, sites),
        )
        self.backbone = lora.merge_and_unload() if merged else lora
        for layer in self.backbone.modules():  # Or each input goes to float32 and back in autocast.
            layer.cast_input_dtype_enabled = False

    def forward(self, pixels: Tensor) -> tuple[Tensor, list[Tensor]]:
        return self.head(self.backbone(_scaled(pixels))), []

    def loss(self, logits: Tensor, layers: list[Tensor], labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.float(), labels)


def _scaled(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2).float() / 127.5 - 1


def _compression(tokens: Tensor) -> Tensor:
    unit = tokens / (torch.linalg.vector_norm(tokens, dim=-1, keepdim=True) + EPS)
    count, width = unit.shape[1:]
    gram = unit @ unit.mT if count < width else unit.mT @ unit
    diagonal = unit.square().mean(dim=1)
    return (gram.square().sum((1, 2)) / count**2 - diagonal.square().sum(1)).clamp_min(0).mean()


def _sufficiency(pooled: Tensor, labels: Tensor, classes: int) -> Tensor:
    """For all layers at once, from `pooled` [L, B, D], with no shape that depends on the labels."""
    members = functional.one_hot(labels, classes).float()
    counts = members.sum(0)
    present = (counts > 0).float()[:, None]
    means = members.T @ pooled / counts.clamp_min(1)[:, None]
    within = (pooled - members @ means).square().sum((1, 2)) / (counts > 1).sum().clamp_min(1)
    centre = means.sum(1, keepdim=True) / present.sum()
    between = 2 * present.sum() * ((means - centre).square() * present).sum((1, 2))
    return within * (present.sum() > 1) / (between + EPS)


def routed_loss(logits: Tensor, layers: list[Tensor], labels: Tensor, gates: Tensor) -> Tensor:
    """Routed PIB with the paper's coefficients, in float32."""
    compression = torch.stack([_compression(x.float()) for x in layers])
    pooled = torch.stack([x[:, 0].float() for x in layers])
    sufficiency = _sufficiency(pooled, labels, logits.shape[1])
    c, s = (v / v.mean().detach().clamp_min(EPS) for v in (compression, sufficiency))
    rising = torch.linspace(0.01, 0.1, len(layers), device=logits.device)
    share = gates.sigmoid()
    regulariser = (share * rising * c + (1 - share) * (0.11 - rising) * s).sum()
    path = ((c + s).diff() - 0.05).relu().sum()
    return functional.cross_entropy(logits.float(), labels) + regulariser + 0.1 * path


def build_vit(vit: dict[str, Any], image_size: int) -> Any:
    return timm.models.VisionTransformer(
        img_size=image_size,
        patch_size=vit["patch"],
        embed_dim=vit["width"],
        depth=vit["depth"],
        num_heads=vit["heads"],
        mlp_ratio=vit["mlp_width"] / vit["width"],
        init_values=1.0 if vit["layer_scale"] else None,
        num_classes=0,
    )


class Peer:
    def __init__(self, case: Case, vit: dict[str, Any], on_gpu: bool, compiled: bool) -> None:
        if on_gpu and not torch.cuda.is_available():
            raise UserError("JAX has a GPU, and this PyTorch does not. Install a CUDA build of it.")
        self._case, self._device = case, torch.device("cuda" if on_gpu else "cpu")
        self._half = case.precision == "bfloat16"
        backbone = build_vit(vit, case.image_size)
        self._model: PromptedViT | LoraViT = (
            LoraViT(backbone, CLASSES, merged=case.kind == "eval")
            if case.recipe == "tuned"
            else PromptedViT(backbone, case.prompt_length, CLASSES)
        )
        self._model.to(self._device)
        if self._half:  # Autocast would convert the frozen matrices again at every step.
            for layer in self._model.backbone.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d) and not layer.weight.requires_grad:
                    layer.to(torch.bfloat16)
        trained = [weight for weight in self._model.parameters() if weight.requires_grad]
        self._optimiser = torch.optim.AdamW(trained, 1e-3, weight_decay=1e-4, fused=True)
        pixels, labels = map(torch.from_numpy, case.batch())
        self._batch = [x.pin_memory() if on_gpu else x for x in (pixels, labels.long())]
        self._forward = torch.compile(self._loss) if compiled else self._loss

    def _loss(self, pixels: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._half):
            logits, layers = self._model(pixels)
        if self._case.kind == "eval":
            return logits
        return self._model.loss(logits, layers, labels)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            batch = (x.to(self._device, non_blocking=True) for x in self._batch)
            if self._case.kind == "eval":
                with torch.inference_mode():
                    self._forward(*batch)
            else:
                self._forward(*batch).backward()
                self._optimiser.step()
                self._optimiser.zero_grad()
        if self._device.type == "cuda":
            torch.cuda.synchronize()

    def describe(self) -> dict[str, Any]:
        on_gpu = self._device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() >> 20 if on_gpu else peak_host_memory_mb()
        return {"peak_memory_mb": peak, "torch": str(torch.__version__), "timm": timm.__version__}
