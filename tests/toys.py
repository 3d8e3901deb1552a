"""Tiny checkpoints in timm's layout, a tiny data set, and a plain ViT to compare against."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[1]
SIZE, WIDTH, DEPTH, HEADS = 16, 16, 2, 2
CLASSES = ("=red", "green, dark", "blue")


class Weights(dict):
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def add(self, name, *shape, spread=0.1, centre=0.0):
        self[name] = self.rng.normal(centre, spread, shape).astype(np.float32)

    def linear(self, name, outputs, *inputs):
        self.add(f"{name}.weight", outputs, *inputs, spread=np.prod(inputs) ** -0.5)
        self.add(f"{name}.bias", outputs)

    def norm(self, name, width):
        self.add(f"{name}.weight", width, centre=1.0)
        self.add(f"{name}.bias", width)

    def block(self, at, width):
        self.norm(f"{at}.norm1", width)
        self.linear(f"{at}.attn.qkv", 3 * width, width)
        self.linear(f"{at}.attn.proj", width, width)
        self.norm(f"{at}.norm2", width)
        self.linear(f"{at}.mlp.fc1", 4 * width, width)
        self.linear(f"{at}.mlp.fc2", width, 4 * width)


def vit_weights(seed=0, depth=DEPTH):
    weights = Weights(seed)
    weights.add("cls_token", 1, 1, WIDTH)
    weights.add("pos_embed", 1, 5, WIDTH)
    weights.linear("patch_embed.proj", WIDTH, 3, 8, 8)
    for index in range(depth):
        weights.block(f"blocks.{index}", WIDTH)
    weights.norm("norm", WIDTH)
    return dict(weights)


def swin_weights():
    """Two stages of widths 8 and 16 and depths 2 and 1, for 16 px: grids 4 and 2, window 2."""
    weights = Weights(0)
    weights.linear("patch_embed.proj", 8, 3, 4, 4)
    weights.norm("patch_embed.norm", 8)
    for at, width in (("0.blocks.0", 8), ("0.blocks.1", 8), ("1.blocks.0", 16)):
        weights.block(f"layers.{at}", width)
        weights.add(f"layers.{at}.attn.relative_position_bias_table", 9, HEADS, spread=1.0)
    weights.norm("layers.1.downsample.norm", 32)
    weights.add("layers.1.downsample.reduction.weight", 16, 32)
    weights.norm("norm", 16)
    return dict(weights)


def write_checkpoint(folder, weights, **model_args):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors")
    config = {
        "architecture": "toy",
        "model_args": {"num_heads": HEADS, **model_args},
        "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.5] * 3, "license": "mit"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_lists(folder, sizes=(("train800", 48), ("val200", 13), ("test", 203))):
    """Noisy images whose class is their strongest colour."""
    rng = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for split, count in sizes:
        lines = []
        for number in range(count):
            pixels = rng.integers(0, 200, (SIZE, SIZE, 3), np.uint8)
            pixels[..., number % 3] += np.uint8(rng.integers(10, 55))
            Image.fromarray(pixels).save(folder / "images" / f"{split}_{number}.png")
            lines.append(f"images/{split}_{number}.png {number % 3}\n")
        (folder / f"{split}.txt").write_text("".join(lines))
    (folder / "classes.txt").write_text("\n".join(CLASSES))
    return folder


def write_folders(folder, sizes):
    """Each class has a colour of its own, under noise."""
    rng = np.random.default_rng(0)
    for name, count in sizes.items():
        (folder / name).mkdir(parents=True)
        colour = rng.integers(0, 226, 3)
        for number in range(count):
            pixels = np.uint8(colour + rng.integers(0, 30, (16, 16, 3)))
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


def plain_vit(weights, images, prompts, shallow=None, edit=lambda block, site, x, y: y):
    """A textbook ViT on PyTorch-layout weights, which really concatenates its prompts.

    `edit` may change the output of a block's linear layers, and its `stream`.
    """

    def linear(name, x):
        _, block, _, site = name.split(".")
        return edit(int(block), site, x, x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])

    def norm(name, x):
        unit = (x - x.mean(-1, keepdims=True)) / jnp.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return unit * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def joined(x, extra):
        return jnp.concatenate([x, jnp.broadcast_to(extra, (len(x), *extra.shape[-2:]))], axis=1)

    x = jax.lax.conv(
        images.transpose(0, 3, 1, 2), weights["patch_embed.proj.weight"], (8, 8), "VALID"
    )
    x = x.reshape(len(x), WIDTH, -1).transpose(0, 2, 1) + weights["patch_embed.proj.bias"]
    x = joined(jnp.tile(weights["cls_token"], (len(x), 1, 1)), x) + weights["pos_embed"]
    real, layers = x.shape[1], []
    x = x if shallow is None else joined(x, shallow)
    for index in range(sum(name.endswith("norm1.bias") for name in weights)):
        at, kept = f"blocks.{index}", x.shape[1]
        x = joined(x, prompts[index]) if index in prompts else x
        qkv = linear(f"{at}.attn.qkv", norm(f"{at}.norm1", x)).reshape(*x.shape[:2], 3, HEADS, -1)
        mixed = jax.nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])
        x = x + linear(f"{at}.attn.proj", mixed.reshape(x.shape))
        hidden = jax.nn.gelu(linear(f"{at}.mlp.fc1", norm(f"{at}.norm2", x)), approximate=False)
        x = (x + linear(f"{at}.mlp.fc2", hidden))[:, :kept]
        x = edit(index, "stream", x, x)
        layers.append(x[:, :real])
    return norm("norm", layers[-1]), layers


def flags(settings, workdir=None):
    """The command line of a run with these settings."""
    rest = {key: value for key, value in settings.items() if key != "data.source"}
    overrides = [f"--config.{key}={value}" for key, value in rest.items()]
    where = [f"--workdir={workdir}"] if workdir else []
    return [f"--config=folder:{settings['data.source']}", *overrides, *where]


def launch(arguments, devices=1, prefix=(), **options):
    """Starts the real program in a process of its own."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "PYTHONPATH": str(ROOT)}
    return subprocess.Popen(
        [*prefix, sys.executable, "-m", "pib_jax.main", *map(str, arguments)],
        env=environment | options.pop("env", {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )


def two_hosts(command, first=(), second=()):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        cluster = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", "--processes=2"]
    own = ["--process_id=0", *first], ["--process_id=1", *second]
    return [launch([*command, *cluster, *more], devices=2) for more in own]


def signal_at_step(name, step):
    """An extension file's text. Its process gets this signal while it fetches that step's batch."""
    return f"""
import signal
from pib_jax.train.feed import TrainFeed

def batches(self, trainable, start, stop, original=TrainFeed.batches):
    for number, batch in enumerate(original(self, trainable, start, stop), start + 1):
        if number == {step}:
            signal.raise_signal(signal.{name})
        yield batch

TrainFeed.batches = batches
"""


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def history(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def result(workdir):
    return json.loads((workdir / "result.json").read_text())


def assert_trees_close(actual, expected, **tolerances):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, **tolerances)


def cores():
    """Those that the automatic choices count on."""
    return min(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(), 16
    )


def listed(folder, split):
    """The paths and labels of a split that `write_lists` wrote."""
    rows = [line.split() for line in Path(folder, f"{split}.txt").read_text().splitlines()]
    return [Path(folder, name) for name, _ in rows], np.array([int(label) for _, label in rows])


def assert_resumed_to(resumed, whole):
    """`whole` may be of another release, machine or version of JAX."""
    for new, old in zip(history(resumed), history(whole), strict=True):
        for name in ("train_loss", "task_loss"):
            np.testing.assert_allclose(new[name], old[name], rtol=1e-3)
    new, old = result(resumed), result(whole)
    assert abs(new["test_accuracy"] - old["test_accuracy"]) < 0.3  # One image of the digits.
    assert old.keys() <= new.keys() and new["data"] == old["data"] and new["resumed_from_step"]
    assert new["selected_epoch"] == old["selected_epoch"]


def assert_same_but_for_the_seed(first, second):
    from pib_jax.store.run_folder import RunFolder
    from pib_jax.store.settings import defining

    ours, theirs = (defining(RunFolder(run).settings()) for run in (first, second))
    assert {name for name in ours if ours[name] != theirs[name]} == {"seed"}
