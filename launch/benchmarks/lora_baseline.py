"""peft's LoRA on DINOv2-S in PyTorch, for a set wall time. It imports nothing of pib_jax.

python launch/benchmarks/lora_baseline.py TASK --minutes=2 --size=56 --augment=flip

TASK is a folder with `classes.txt`, `train800.txt` and `test.txt`. The last line printed is JSON.
"""

import argparse
import json
import math
import time
from pathlib import Path
from typing import Any

BEGAN = time.perf_counter()  # Importing PyTorch counts, as importing JAX does for pib_jax.
BATCH, SHIFT, WARMUP = 16, 0.08, 0.1
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load(task: Path, split: str, size: int) -> tuple[Any, Any]:
    import numpy as np
    import torch
    from PIL import Image

    rows = [line.rsplit(maxsplit=1) for line in (task / f"{split}.txt").read_text().splitlines()]
    images = [Image.open(task / name).convert("RGB").resize((size, size)) for name, _ in rows]
    pixels = (np.stack(images) / np.float32(255) - np.float32(MEAN)) / np.float32(STD)
    return torch.tensor(pixels).permute(0, 3, 1, 2), torch.tensor([int(n) for _, n in rows])


def build(classes: int, height: int, width: int) -> Any:
    import peft
    import torch
    import transformers

    model = transformers.Dinov2ForImageClassification.from_pretrained(
        "facebook/dinov2-small", num_labels=classes
    )
    torch.nn.init.zeros_(model.classifier.weight)
    # The positions are resized once here, and not in every step.
    embeddings, tokens = model.dinov2.embeddings, 1 + (height // 14) * (width // 14)
    positions = embeddings.interpolate_pos_encoding(torch.empty(1, tokens, 384), height, width)
    positions = positions.detach()
    embeddings.interpolate_pos_encoding = lambda tokens, *_: positions.to(tokens.device)
    lora = peft.LoraConfig(r=8, target_modules="all-linear", modules_to_save=["classifier"])
    return peft.get_peft_model(model, lora)


def augmented(images: Any, kind: str) -> Any:
    import torch

    (height, width), changed = images.shape[-2:], []
    down, across = round(SHIFT * height), round(SHIFT * width)
    for image in torch.nn.functional.pad(images, (across, across, down, down), "replicate"):
        top, left = (int(torch.randint(2 * most + 1, ())) for most in (down, across))
        turns, mirror = divmod(int(torch.randint({"none": 1, "flip": 2, "d4": 8}[kind], ())), 2)
        turns = turns if height == width else turns // 2 * 2
        image = image[:, top : top + height, left : left + width].rot90(turns, (1, 2))
        changed.append(image.flip(2) if mirror else image)
    return torch.stack(changed)


def fit(model: Any, images: Any, labels: Any, loss: Any, args: Any) -> tuple[Any, dict[str, float]]:
    """The trained model as a function, and its steps and seconds.

    The rate follows the clock, so the schedule ends just as the time does.
    """
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = model.to(device).train()
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimiser = torch.optim.AdamW(trained, weight_decay=0.01, fused=True)
    half = device == "cuda" or torch.cpu._is_avx512_bf16_supported()

    def logits(batch: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=half):
            output = model(batch.to(device, memory_format=torch.channels_last))
        return output.logits.float()

    start, end = time.perf_counter(), BEGAN + 60 * args.minutes
    steps, order = 0, torch.arange(0)
    while (now := time.perf_counter()) < end:
        done = (now - start) / (end - start)
        falling = (1 + math.cos(math.pi * (done - WARMUP) / (1 - WARMUP))) / 2
        optimiser.param_groups[0]["lr"] = args.rate * (done / WARMUP if done < WARMUP else falling)
        order = order if len(order) >= BATCH else torch.randperm(len(labels))
        rows, order = order[:BATCH], order[BATCH:]
        loss(logits(augmented(images[rows], args.augment)), labels[rows].to(device)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimiser.step()
        optimiser.zero_grad()
        steps += 1
    model.eval()

    @torch.no_grad()
    def predict(images: Any) -> Any:
        return torch.cat([logits(batch).cpu() for batch in images.split(50)])

    return predict, {"seconds": round(now - BEGAN, 1), "steps": steps}


def run(args: argparse.Namespace) -> dict[str, float]:
    import torch

    torch.manual_seed(args.seed)
    images, labels = load(args.task, "train800", args.size)
    classes = len((args.task / "classes.txt").read_text().splitlines())
    model = build(classes, args.size, args.size)
    predict, scores = fit(model, images, labels, torch.nn.functional.cross_entropy, args)
    images, labels = load(args.task, "test", args.size)
    right = predict(images).argmax(1) == labels
    return scores | {"accuracy": round(100 * float(right.double().mean()), 2)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--size", type=int, required=True)
    parser.add_argument("--rate", type=float, default=0.001)
    parser.add_argument("--augment", choices=("none", "flip", "d4"), default="none")
    parser.add_argument("--seed", type=int, default=0)
    print(json.dumps(run(parser.parse_args())))
