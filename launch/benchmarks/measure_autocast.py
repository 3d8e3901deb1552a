"""How far bfloat16 moves a gradient, in a GPU's form of our step and under PyTorch's autocast.

python launch/benchmarks/measure_autocast.py BACKBONE SOURCE BATCHES

Both start from the same weights and images, and are held against PyTorch in float32. Each line has
the cosine of the prompts' whole gradient, and the least cosine in a block.
"""

import argparse
import os
from typing import Any

os.environ["XLA_FLAGS"] = "--xla_allow_excess_precision=false"  # Round wherever a GPU would.

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pib_jax.data.catalog import open_dataset
from pib_jax.data.loading.sampler import BalancedSampler
from pib_jax.export.fold import fused
from pib_jax.inputs import InputSpec
from pib_jax.models.weights.locate import locate
from pib_jax.speed import agreement, peer
from pib_jax.speed.cases import CLASSES, Case
from pib_jax.speed.ours import Ours

SIZE, BATCH, PROMPTS = 224, 8, 50


class QuickProducts(TorchDispatchMode):
    """Sums bfloat16 products in float32, as tensor cores do. Old CPUs take minutes otherwise."""

    def __torch_dispatch__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        product = call in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if product and args[0].dtype == torch.bfloat16:
            return call(*(x.float() for x in args), **kwargs or {}).bfloat16()
        return call(*args, **kwargs or {})


def in_pytorch(ours: Ours) -> peer.PromptedViT:
    """With our weights. The baseline scales pixels to ±1, so the first layer makes up for that."""
    model, params, trained = ours.engine.model, ours.engine.params, ours.state().trainable
    spec, mean, std = model.architecture, np.array(model.pixel_mean), np.array(model.pixel_std)
    kernel = params["patch_embed"]["kernel"].reshape(spec.patch, spec.patch, 3, -1)
    shift = np.einsum("yxcd,c->d", kernel, (0.5 - mean) / std)
    state = {
        "patch_embed.proj.weight": (kernel * (0.5 / std)[:, None]).transpose(3, 2, 0, 1),
        "patch_embed.proj.bias": params["patch_embed"]["bias"] + shift,
        "cls_token": params["class_token"][None, None],
        "pos_embed": params["positions"][None],
    }
    layers = {"norm": params["norm"]}
    for index in range(spec.depth):
        block, at = params[f"block{index}"], f"blocks.{index}."
        layers |= {at + "attn.qkv": fused(block), at + "attn.proj": block["proj"]}
        layers |= {f"{at}norm{n}": block[f"norm{n}"] for n in (1, 2)}
        layers |= {f"{at}mlp.fc{n}": block[f"fc{n}"] for n in (1, 2)}
        state |= {f"{at}ls{n}.gamma": block[f"scale{n}"] for n in (1, 2) if spec.layer_scale}
    for name, layer in layers.items():
        state[f"{name}.weight"] = layer["kernel"].T if "kernel" in layer else layer["scale"]
        state[f"{name}.bias"] = layer["bias"]
    state = {f"backbone.{name}": weights for name, weights in state.items()}
    state["prompts"] = [trained["prompts"][f"block{i}"]["tokens"] for i in range(spec.depth)]
    state |= {"head.weight": trained["head"]["kernel"].T, "head.bias": trained["head"]["bias"]}
    state["gates"] = trained["gates"]
    theirs = peer.PromptedViT(peer.build_vit(vars(spec), SIZE), PROMPTS, CLASSES)
    theirs.load_state_dict({k: torch.tensor(np.float32(v)) for k, v in state.items()})
    for layer in theirs.modules():
        if isinstance(layer, torch.nn.LayerNorm):
            layer.eps = spec.eps
    return theirs


def their_gradient(model: peer.PromptedViT, pixels: Any, labels: Any, half: bool) -> np.ndarray:
    with QuickProducts():
        with torch.autocast("cpu", torch.bfloat16, enabled=half):
            outputs = model(torch.from_numpy(pixels))
        loss = model.loss(*outputs, torch.from_numpy(labels).long())
        return torch.autograd.grad(loss, model.prompts)[0].flatten(1).double().numpy()


def cosines(found: np.ndarray, true: np.ndarray) -> str:
    least = min(map(agreement.cosine, found, true))
    return f"{agreement.cosine(found.ravel(), true.ravel()):.4f}, {least:.3f}"


def measure(backbone: str, source: str, batches: int) -> None:
    case = Case("train", "pib_routed", str(locate(backbone)), SIZE, BATCH, PROMPTS, "float32")
    train, theirs = open_dataset(source).splits["train"], in_pytorch(Ours(case))
    by_depth = np.argsort(sorted(range(len(theirs.prompts)), key=str))  # A tree sorts its names.
    for rows in map(BalancedSampler(train.labels, BATCH, seed=0), range(batches)):
        pixels = np.stack([InputSpec(SIZE).stretch(train[int(row)][0]) for row in rows])
        images = pixels, train.labels[rows].astype(np.int32) % CLASSES
        true, autocast = (their_gradient(theirs, *images, half) for half in (False, True))
        step = agreement.one_step(case, "bfloat16", {"train.layout": "gpu"}, images)
        ours = np.array(step.gradient)[by_depth]
        print(f"pib_jax {cosines(ours, true)}; autocast {cosines(autocast, true)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backbone")
    parser.add_argument("source")
    parser.add_argument("batches", type=int)
    measure(**vars(parser.parse_args()))
