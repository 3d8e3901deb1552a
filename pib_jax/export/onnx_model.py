"""A folded ViT or Swin classifier as an ONNX graph, from uint8 pixels to probabilities.

It is built with the `onnx` package itself, since jax2onnx 0.13 does not import beside jax 0.12.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

import pib_jax
from pib_jax.evaluation.inference import Predictor
from pib_jax.export import outputs, traced
from pib_jax.export.fold import CannotFoldError, Folded, fused
from pib_jax.export.graph import Graph, Value
from pib_jax.models.attention import QKV, AttentionShape
from pib_jax.models.block import BlockShape
from pib_jax.models.positions import Rotary
from pib_jax.models.swin import SwinSpec
from pib_jax.models.vit import ViTSpec
from pib_jax.models.windows import Windows
from pib_jax.structs import Tree

INPUT = "image"


def build(folded: Folded, predictor: Predictor | None = None) -> onnx.ModelProto:
    """`predictor` has the thresholds behind the label and the mark of a foreign image."""
    model, builder, head = folded.model, _Builder(folded), folded.trainable["head"]
    spec: Any = model.architecture
    patches = builder.patches()
    features = (builder.swin if isinstance(spec, SwinSpec) else builder.vit)(patches, spec)
    chances = builder.op("Softmax", builder.dense(features, head), name="probabilities")
    builder.output(chances, np.float32, model.classes)
    embedding = builder.op("Identity", features, name="embedding")
    builder.output(embedding, np.float32, len(head["kernel"]))
    if predictor:
        outputs.add(builder, builder.pixels, chances, features, predictor)
    producer = {"producer_name": "pib_jax", "producer_version": pib_jax.__version__}
    return builder.model(INPUT, model.input.shape, **producer)


class _Builder(Graph):
    """Follows `models/vit.py`, `swin.py` and `block.py`; export checks the result against them."""

    def __init__(self, folded: Folded) -> None:
        super().__init__()
        self._folded, self._params, self._tuning = folded, folded.params, folded.model.tuning
        self.pixels = self.op("Cast", INPUT, to=onnx.TensorProto.FLOAT)  # TensorRT reads no uint8.
        self._input, self._batch = folded.model.input, self.op("Shape", self.pixels, end=1)

    def patches(self) -> Value:
        model = self._folded.model
        patch, std = model.architecture.patch, np.array(model.pixel_std)
        rows, columns = model.input.grid(patch)
        x = self.transpose(
            self.reshape(self.pixels, 0, rows, patch, columns, 3 * patch), 0, 1, 3, 2, 4
        )
        # Scaling whole patches is far quicker than scaling rows of three values.
        scale, shift = (
            np.tile(np.broadcast_to(value, 3), patch**2)
            for value in (1 / (255 * std), np.array(model.pixel_mean) / std)
        )
        x = self.reshape(x, 0, rows * columns, 3 * patch**2)
        return self.op("Sub", self.op("Mul", x, scale), shift)

    def vit(self, patches: Value, spec: ViTSpec) -> Value:
        params, count = self._params, math.prod(self._input.grid(spec.patch)) + spec.prefix_tokens
        x = self._with_shallow_prompts(self._embed(patches, spec))
        first_is_enough = spec.class_token and not self._tuning.mean_token
        for index in range(spec.depth):
            shape = spec.block_shape(self._input.size, index == spec.depth - 1 and first_is_enough)
            x = self._block(x, index, shape)
        x = self._norm_site("", "norm", self.cut(x, 0, count), params["norm"], spec.eps)
        features = self.take(x, 0) if spec.class_token else self._pool(x, params["pool"], shape)
        if not self._tuning.mean_token:
            return features
        mean = self.mean(self.cut(x, spec.prefix_tokens, count))
        return self.op("Concat", features, mean, axis=1)

    def swin(self, patches: Value, spec: SwinSpec) -> Value:
        params, size, index = self._params, self._input.size, 0
        x = self._dense_site("", "patch_proj", patches, params["patch_embed"])
        x, widths = self.norm(x, params["patch_norm"], spec.eps), (3 * spec.patch**2, spec.width)
        x = self._with_shallow_prompts(self._adapt("", "patch_embed", patches, x, widths))
        for stage, blocks in enumerate(spec.depths):
            grid = size // spec.patch >> stage
            if stage:
                x = self._merge(x, f"merge{stage}", grid, spec.eps)
            for place in range(blocks):
                shape = spec.block_shape(stage, place, size, self._tuning.shallow_length)
                x, index = self._block(x, index, shape), index + 1
        x = self.cut(x, 0, grid**2)
        return self.mean(self._norm_site("", "norm", x, params["norm"], spec.eps))

    def _embed(self, patches: Value, spec: ViTSpec) -> Value:
        params, first = self._params, int(spec.class_token)
        x = self._dense_site("", "patch_embed", patches, params["patch_embed"])
        prefix = params["class_token"][None] if first else np.zeros((0, spec.width))
        if not spec.rotary_base:
            x = self.op("Add", x, params["positions"][first:])
            prefix = prefix + params["positions"][:first]
        if spec.registers:
            prefix = np.concatenate([prefix, params["registers"]])
        if len(prefix):
            x = self.op("Concat", self._per_image(prefix), x, axis=1)
        return self.norm(x, params["embedding_norm"], spec.eps) if spec.embedding_norm else x

    def _pool(self, tokens: Value, layers: Tree, shape: BlockShape) -> Value:
        query = layers["probe"] @ layers["query"]["kernel"] + layers["query"]["bias"]
        query = query.reshape(shape.attention.heads, 1, -1)
        key, value = (
            self.reshape(self.dense(tokens, layers[name]), 0, 0, len(query), -1) for name in QKV[1:]
        )
        logits = self.op("MatMul", query / query.shape[-1] ** 0.5, self.transpose(key, 0, 2, 3, 1))
        mixed = self.op("MatMul", self.op("Softmax", logits), self.transpose(value, 0, 2, 1, 3))
        x = self.dense(self.reshape(mixed, 0, query.size), layers["proj"])
        hidden = self.dense(self.norm(x, layers["norm"], shape.eps), layers["fc1"])
        return self.op("Add", x, self.dense(self.activate(hidden, shape.activation), layers["fc2"]))

    def _adapt(self, scope: str, site: str, x: Value, y: Value, widths: Sequence[int]) -> Value:
        """Applies the PEFT methods that could not be folded into the site's layer."""
        for name, edit in self._folded.edits(scope, site).items():
            try:
                y = traced.on_rows(self, edit, (x, y), widths)
            except traced.NoOnnxFormError as error:
                raise CannotFoldError(f"{name}, which uses JAX's {error} at {site},") from None
        return y

    def _dense_site(self, scope: str, site: str, x: Value, layer: Tree) -> Value:
        return self._adapt(scope, site, x, self.dense(x, layer), layer["kernel"].shape)

    def _norm_site(self, scope: str, site: str, x: Value, layer: Tree, eps: float) -> Value:
        return self._adapt(scope, site, x, self.norm(x, layer, eps), layer["bias"].shape * 2)

    def _per_image(self, constant: np.ndarray, *copies: int) -> Value:
        """With an axis for the batch before it, and then one for each of `copies`."""
        shape = self.op("Concat", self._batch, (*copies, *constant.shape), axis=0)
        return self.op("Expand", constant, shape)

    def _with_shallow_prompts(self, x: Value) -> Value:
        prompts = self._folded.trainable.get("prompts", {}).get("tokens")
        return x if prompts is None else self.op("Concat", x, self._per_image(prompts), axis=1)

    def _merge(self, x: Value, scope: str, grid: int, eps: float) -> Value:
        """`grid` is the side after merging."""
        layers = self._params[scope]
        cells = np.arange(4 * grid**2).reshape(grid, 2, grid, 2).transpose(0, 2, 3, 1).ravel()
        carried = np.repeat(4 * grid**2 + np.arange(self._tuning.shallow_length), 4)
        x = self.take(x, np.concatenate([cells, carried]))
        x = self.reshape(x, 0, -1, len(layers["norm"]["scale"]))
        x = self._norm_site(scope, "merge_norm", x, layers["norm"], eps)
        return self.dense(x, layers["reduction"])

    def _block(self, x: Value, index: int, shape: BlockShape) -> Value:
        scope, class_only = f"block{index}", shape.attention.class_only
        layers = self._params[scope]
        widths = layers["proj"]["kernel"].shape

        def branch(number: int, name: str, x: Value, mlp_input: Value = "") -> Value:
            """A branch's last layer. LayerScale goes into its weights, unless PEFT lies between."""
            layer, scale = layers[name], layers.get(f"scale{number}")
            sites = (name, "mlp") if mlp_input else (name,)
            if scale is not None and not any(self._folded.edits(scope, site) for site in sites):
                layer, scale = {key: value * scale for key, value in layer.items()}, None
            y = self._dense_site(scope, name, x, layer)
            y = self._adapt(scope, "mlp", mlp_input, y, widths) if mlp_input else y
            return y if scale is None else self.op("Mul", y, scale)

        normed = self._norm_site(scope, "norm1", x, layers["norm1"], shape.eps)
        mixed = self._attention(normed, index, shape.attention, shape.eps)
        x = self.op("Add", self.cut(x, 0, 1) if class_only else x, branch(1, "proj", mixed))
        normed = self._norm_site(scope, "norm2", x, layers["norm2"], shape.eps)
        hidden = self._dense_site(scope, "fc1", normed, layers["fc1"])
        if shape.gated:
            gate, value = self._split(hidden, 2, shape.mlp_width)
            hidden = self.op("Mul", self.activate(gate, shape.activation), value)
        else:
            hidden = self.activate(hidden, shape.activation)
        x = self.op("Add", x, branch(2, "fc2", hidden, normed))
        return self._adapt(scope, "stream", x, x, widths)

    def _split(self, x: Value, parts: int, width: int) -> list[Value]:
        return [self.cut(x, part * width, (part + 1) * width, axis=-1) for part in range(parts)]

    def _project(self, tokens: Value, scope: str, class_only: bool, scale: float) -> list[Value]:
        """The queries, times `scale`, and the keys and values."""
        layers = self._params[scope]
        if self._folded.edits(scope, "qkv"):
            qkv = self._dense_site(scope, "qkv", tokens, fused(layers))
            query, key, value = self._split(qkv, 3, len(layers["query"]["bias"]))
            query = self.cut(query, 0, 1) if class_only else query
            return [self.op("Mul", query, scale), key, value]
        scaled = {name: weights * scale for name, weights in layers["query"].items()}
        query = self.dense(self.cut(tokens, 0, 1) if class_only else tokens, scaled)
        return [query, self.dense(tokens, layers["key"]), self.dense(tokens, layers["value"])]

    def _rotate(self, x: Value, rotary: Rotary, head: int) -> Value:
        """`x` is [B, N, H, E], with all of a block's tokens."""
        count = rotary.prefix + rotary.grid**2 + self._tuning.shallow_length
        angles, signs = rotary.angles(count, head)[:, None], np.repeat([-1, 1], head // 2)
        across = self.take(x, np.roll(np.arange(head), head // 2), axis=3)
        turned = self.op("Mul", across, signs * np.sin(angles))
        return self.op("Add", self.op("Mul", x, np.cos(angles)), turned)

    def _attention(self, tokens: Value, index: int, shape: AttentionShape, eps: float) -> Value:
        """In Swin, an axis of windows follows the batch's."""
        layers, windows = self._params[f"block{index}"], shape.windows
        width = len(layers["query"]["bias"])
        head, lead = width // shape.heads, (0, 1) if windows else (0,)
        keep, (rows, heads, last) = [0] * (len(lead) + 1), range(len(lead), len(lead) + 3)
        if windows:
            tokens = self.take(tokens, windows.members())

        def joined(x: Value, prompts: np.ndarray, axis: int) -> Value:
            copies = [windows.count] if windows else []
            return self.op("Concat", x, self._per_image(prompts, *copies), axis=axis)

        query, key, value = (
            self.reshape(x, *keep, shape.heads, head)
            for x in self._project(tokens, f"block{index}", shape.class_only, head**-0.5)
        )
        if shape.rotary:
            query = query if shape.class_only else self._rotate(query, shape.rotary, head)
            key = self._rotate(key, shape.rotary, head)
        query, value = (self.transpose(x, *lead, heads, rows, last) for x in (query, value))
        key = self.transpose(key, *lead, heads, last, rows)
        if prompts := self._folded.prompt_keys_and_values(index, eps):
            keys, values = (x.reshape(-1, shape.heads, head) for x in prompts)
            key = joined(key, keys.transpose(1, 2, 0), -1)
            value = joined(value, values.transpose(1, 0, 2), -2)
        logits = self.op("MatMul", query, key)
        if windows:
            bias, extra = windows.bias(layers["position_bias"]), self._tuning.prompt_length(index)
            logits = self.op("Add", logits, np.pad(bias, ((0, 0), (0, 0), (0, 0), (0, extra))))
        mixed = self.op("MatMul", self.op("Softmax", logits), value)
        mixed = self.reshape(self.transpose(mixed, *lead, heads, rows, last), *keep, width)
        return self._join_windows(mixed, windows, width) if windows else mixed

    def _join_windows(self, mixed: Value, windows: Windows, width: int) -> Value:
        members = windows.members()
        order = np.argsort(members.ravel(), kind="stable")[: windows.grid**2]
        tokens = self.take(self.reshape(mixed, 0, -1, width), order)
        if not windows.prompts:
            return tokens
        gathered = self.cut(mixed, windows.size**2, members.shape[1], axis=2)
        return self.op("Concat", tokens, self.mean(gathered), axis=1)
