"""A folded ViT or Swin classifier as an ONNX graph, from uint8 pixels to probabilities.

It is built with the `onnx` package itself, since jax2onnx 0.13 does not import beside jax 0.12.
"""

from typing import Any

import numpy as np
import onnx

import pib_jax
from pib_jax.export.fold import Folded
from pib_jax.export.graph import Graph, Value
from pib_jax.models.block import BlockShape
from pib_jax.models.swin import SwinSpec
from pib_jax.models.windows import Windows
from pib_jax.structs import Tree

INPUT, OUTPUT = "image", "probabilities"


def build(folded: Folded) -> onnx.ModelProto:
    model, builder = folded.model, _Builder(folded)
    spec, size = model.architecture, model.image_size
    patches = builder.patches()
    features = (
        builder.swin(patches, spec) if isinstance(spec, SwinSpec) else builder.vit(patches, spec)
    )
    builder.op("Softmax", builder.dense(features, folded.trainable["head"]), name=OUTPUT)
    return builder.model(
        {INPUT: (np.uint8, ["batch", size, size, 3])},
        {OUTPUT: (np.float32, ["batch", model.classes])},
        producer_name="pib_jax",
        producer_version=pib_jax.__version__,
    )


class _Builder(Graph):
    """Follows `models/vit.py`, `swin.py` and `block.py`; export checks the result against them."""

    def __init__(self, folded: Folded) -> None:
        super().__init__()
        self._folded, self._params, self._tuning = folded, folded.params, folded.model.tuning
        self._batch = self.op("Shape", INPUT, end=1)

    def patches(self) -> Value:
        model = self._folded.model
        patch, std = model.architecture.patch, np.array(model.pixel_std)
        side = model.image_size // patch
        x = self.op("Mul", self.op("Cast", INPUT, to=onnx.TensorProto.FLOAT), 1 / (255 * std))
        x = self.op("Sub", x, np.array(model.pixel_mean) / std)
        x = self.transpose(self.reshape(x, 0, side, patch, side, 3 * patch), 0, 1, 3, 2, 4)
        return self.dense(self.reshape(x, 0, side**2, 3 * patch**2), self._params["patch_embed"])

    def vit(self, x: Value, spec: Any) -> Value:
        params, count = self._params, len(self._params["positions"])
        token = self._per_image((params["class_token"] + params["positions"][0])[None])
        x = self.op("Concat", token, self.op("Add", x, params["positions"][1:]), axis=1)
        x = self._with_shallow_prompts(x)
        shape = BlockShape(spec.heads, spec.mlp_width, spec.eps, spec.gelu, spec.layer_scale)
        for index in range(spec.depth):
            x = self._block(
                x, index, shape, index == spec.depth - 1 and not self._tuning.mean_token
            )
        x = self.norm(x, params["norm"], spec.eps)
        if self._tuning.mean_token:
            return self.op("Concat", self.take(x, 0), self.mean(self.cut(x, 1, count)), axis=1)
        return self.take(x, 0)

    def swin(self, x: Value, spec: SwinSpec) -> Value:
        params, size, index = self._params, self._folded.model.image_size, 0
        x = self._with_shallow_prompts(self.norm(x, params["patch_norm"], spec.eps))
        for stage, blocks in enumerate(spec.depths):
            grid = size // spec.patch >> stage
            if stage:
                x = self._merge(x, params[f"merge{stage}"], grid, spec.eps)
            for place in range(blocks):
                x = self._block(x, index, spec.block_shape(stage, place, size), False)
                index += 1
        return self.mean(self.norm(self.cut(x, 0, grid**2), params["norm"], spec.eps))

    def _per_image(self, constant: np.ndarray) -> Value:
        return self.op(
            "Expand", constant[None], self.op("Concat", self._batch, constant.shape, axis=0)
        )

    def _with_shallow_prompts(self, x: Value) -> Value:
        if not self._tuning.shallow_length:
            return x
        return self.op(
            "Concat", x, self._per_image(self._folded.trainable["prompts"]["tokens"]), axis=1
        )

    def _merge(self, x: Value, layers: Tree, grid: int, eps: float) -> Value:
        """`grid` is the side after merging."""
        cells = np.arange(4 * grid**2).reshape(grid, 2, grid, 2).transpose(0, 2, 3, 1).ravel()
        carried = np.repeat(4 * grid**2 + np.arange(self._tuning.shallow_length), 4)
        x = self.take(x, np.concatenate([cells, carried]))
        x = self.reshape(x, 0, -1, len(layers["norm"]["scale"]))
        return self.dense(self.norm(x, layers["norm"], eps), layers["reduction"])

    def _block(self, x: Value, index: int, shape: BlockShape, class_only: bool) -> Value:
        layers = self._params[f"block{index}"]

        def scaled(layer: Tree, number: int) -> Tree:
            return {name: value * layers.get(f"scale{number}", 1) for name, value in layer.items()}

        normed = self.norm(x, layers["norm1"], shape.eps)
        mixed = self._attention(
            self.cut(normed, 0, 1) if class_only else normed, normed, index, shape
        )
        x = self.cut(x, 0, 1) if class_only else x
        x = self.op("Add", x, self.dense(mixed, scaled(layers["proj"], 1)))
        normed = self.norm(x, layers["norm2"], shape.eps)
        hidden = self.gelu(self.dense(normed, layers["fc1"]), shape.gelu)
        x = self.op("Add", x, self.dense(hidden, scaled(layers["fc2"], 2)))
        for name, adapter in self._tuning.peft:
            weights: Tree = self._folded.trainable["peft"][f"block{index}"][f"mlp_{name}"]
            down = self.dense(normed, {"kernel": weights["down"], "bias": weights["down_bias"]})
            up = {k: adapter.scale * weights[w] for k, w in (("kernel", "up"), ("bias", "up_bias"))}  # type: ignore[attr-defined]
            x = self.op("Add", x, self.dense(self.op("Relu", down), scaled(up, 2)))
        return x

    def _attention(self, queries: Value, tokens: Value, index: int, shape: BlockShape) -> Value:
        """In Swin, an axis of windows follows the batch's."""
        layers, windows = self._params[f"block{index}"], shape.windows
        width = len(layers["query"]["bias"])
        head, lead = width // shape.heads, (0, 1) if windows else (0,)
        keep, (rows, heads, last) = [0] * (len(lead) + 1), range(len(lead), len(lead) + 3)
        if windows:
            queries = tokens = self.take(tokens, self._members(windows))

        def project(x: Value, layer: Tree, *order: int) -> Value:
            return self.transpose(
                self.reshape(self.dense(x, layer), *keep, shape.heads, head), *lead, *order
            )

        def joined(x: Value, constant: np.ndarray, axis: int) -> Value:
            copies = (
                np.broadcast_to(constant, (windows.count, *constant.shape)) if windows else constant
            )
            wanted = self.op("Concat", self._batch, copies.shape, axis=0)
            return self.op("Concat", x, self.op("Expand", constant, wanted), axis=axis)

        query = project(
            queries, {k: v / head**0.5 for k, v in layers["query"].items()}, heads, rows, last
        )
        key = project(tokens, layers["key"], heads, last, rows)
        value = project(tokens, layers["value"], heads, rows, last)
        prompts = [
            p.reshape(-1, shape.heads, head)
            for p in self._folded.prompt_keys_and_values(index, shape.eps)
        ]
        if prompts:
            key = joined(key, prompts[0].transpose(1, 2, 0), -1)
            value = joined(value, prompts[1].transpose(1, 0, 2), -2)
        logits = self.op("MatMul", query, key)
        if windows:
            carried = self._tuning.shallow_length
            extra = carried + self._tuning.prompt_length(index)
            bias = np.asarray(windows.bias(layers["position_bias"]))
            logits = self.op(
                "Add", logits, np.pad(bias, ((0, 0), (0, 0), (0, carried), (0, extra)))
            )
        mixed = self.op("MatMul", self.op("Softmax", logits), value)
        mixed = self.reshape(self.transpose(mixed, *lead, heads, rows, last), *keep, width)
        return self._join_windows(mixed, windows, width) if windows else mixed

    def _members(self, windows: Windows) -> np.ndarray:
        """[windows, n]: the tokens of each window, and then the shallow prompts."""
        carried = windows.grid**2 + np.arange(self._tuning.shallow_length)
        return np.concatenate([windows.places(), np.tile(carried, (windows.count, 1))], axis=1)

    def _join_windows(self, mixed: Value, windows: Windows, width: int) -> Value:
        members, real = self._members(windows), windows.size**2
        order = np.argsort(members.ravel(), kind="stable")[: windows.grid**2]
        tokens = self.take(self.reshape(mixed, 0, -1, width), order)
        if not self._tuning.shallow_length:
            return tokens
        return self.op(
            "Concat", tokens, self.mean(self.cut(mixed, real, members.shape[1], axis=2)), axis=1
        )
