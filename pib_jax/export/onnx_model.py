"""A folded ViT or Swin classifier as an ONNX graph, from uint8 pixels to probabilities.

It is built with the `onnx` package itself, since jax2onnx 0.13 does not import beside jax 0.12.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx

import pib_jax
from pib_jax.evaluation.inference import Predictor
from pib_jax.export import outputs, traced
from pib_jax.export.fold import CannotFoldError, Folded, layer_at
from pib_jax.export.graph import Graph, Value
from pib_jax.models.attention import QKV, AttentionShape
from pib_jax.models.block import BRANCHES, BlockShape
from pib_jax.models.classifier import PATCH_EPS
from pib_jax.models.positions import Rotary
from pib_jax.models.swin import SwinSpec
from pib_jax.models.vit import ViTSpec, reads_first_token
from pib_jax.models.windows import Windows
from pib_jax.structs import Tokens, Tree
from pib_jax.targets.classification import Classification

INPUT, LOGITS = "image", "logits"


def build(folded: Folded, predictor: Predictor | None = None) -> onnx.ModelProto:
    """`predictor` has the thresholds behind the label and the mark of a foreign image."""
    model, builder = folded.model, _Builder(folded)
    spec: Any = model.architecture
    target = predictor.target if predictor else Classification(("",) * model.classes)
    patches = builder.patches()
    features = (builder.swin if isinstance(spec, SwinSpec) else builder.vit)(patches, spec)
    features = builder.over_tiles(features, model.feature_width)
    scores = builder.patch_scores() if model.by_patch else None
    logits = builder.pooled(scores) if scores else builder.head(features)
    logits = builder.op("Div", logits, float(model.temperature), name=LOGITS)
    answers = target.answers({})
    chances = builder.op("Identity", target.write_values(builder, logits), name=answers.outputs[0])
    builder.output(chances, np.float32, answers.width)
    embedding = builder.op("Identity", features, name="embedding")
    builder.output(embedding, np.float32, model.feature_width)
    if predictor:
        outputs.add(builder, builder.pixels, chances, features, predictor)
    if scores:
        builder.output(scores, np.float32, *builder.grid, model.classes)
    producer = {"producer_name": "pib_jax", "producer_version": pib_jax.__version__}
    return builder.model(model.input.shape, **producer)


class _Builder(Graph):
    """Follows `models/vit.py`, `swin.py` and `block.py`; export checks the result against them."""

    def __init__(self, folded: Folded) -> None:
        super().__init__(INPUT)
        self._folded, self._params, self._tuning = folded, folded.params, folded.model.tuning
        self._whole = folded.model.input
        self._input: Any = self._whole.tile
        self._last = ""  # The last block's patch tokens,
        self.grid = 0, 0  # and their rows and columns in a whole image.
        self._first_only = False  # Whether only the class token is left.

    def head(self, features: Value) -> Value:
        model, weights = self._folded.model, self._folded.trainable["head"]
        if not model.head:
            return self.dense(features, weights)
        logits = functools.partial(model.head.apply, weights)
        return self._traced("The head", "", logits, [features], [(model.feature_width,)])

    def over_tiles(self, features: Value, width: int) -> Value:
        """Each image's mean. From here on, a batch is of images again."""
        if (count := self._whole.tile_count) == 1:
            return features
        features = self.mean(self.reshape(features, -1, count, width))
        self.count_rows(features)
        return features

    def patch_scores(self) -> Value:
        head, (down, across) = self._folded.trainable["head"], self._whole.tiles
        ones, (rows, columns) = np.ones(len(head["kernel"])), self.grid
        scores = self.dense(
            self.norm(self._last, {"scale": ones, "bias": 0 * ones}, PATCH_EPS), head
        )
        cells = self.reshape(
            scores, -1, down, across, rows // down, len(head["bias"]) * columns // across
        )
        shape = (0, rows, columns, len(head["bias"]))
        return self.op("Reshape", self.transpose(cells, 0, 1, 3, 2, 4), shape, name="patch_scores")

    def pooled(self, scores: Value) -> Value:
        total = self.op("ReduceLogSumExp", scores, axes=[1, 2], keepdims=0)
        return self.op("Sub", total, math.log(math.prod(self.grid)))

    def _keep_last(self, tokens: Value, grid: tuple[int, int]) -> None:
        down, across = self._whole.tiles
        self._last, self.grid = tokens, (down * grid[0], across * grid[1])

    def _tiles(self) -> Value:
        if self._whole.tile_count == 1:
            return self.pixels
        (down, across), (height, width, _) = self._whole.tiles, self._input.shape
        cells = self.reshape(self.pixels, 0, down, height, across, 3 * width)
        tiles = self.reshape(self.transpose(cells, 0, 1, 3, 2, 4), -1, height, width, 3)
        self.count_rows(tiles)
        return tiles

    def patches(self) -> Value:
        model = self._folded.model
        patch, std = model.architecture.patch, np.array(model.pixel_std)
        rows, columns = self._input.grid(patch)
        x = self.transpose(
            self.reshape(self._tiles(), 0, rows, patch, columns, 3 * patch), 0, 1, 3, 2, 4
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
        first_only = reads_first_token(spec, self._tuning) and not self._folded.model.by_patch
        last = spec.depth - 1 if first_only else None
        for index in range(spec.depth):
            shape = spec.block_shape(self._input.size, self._tuning.shallow_length, index == last)
            x = self._block(x, index, shape)
        if self._folded.model.by_patch:
            self._keep_last(self.cut(x, spec.prefix_tokens, count), self._input.grid(spec.patch))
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
        self._keep_last(x := self.cut(x, 0, grid**2), (grid, grid))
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
            x = self.op("Concat", self.for_each_image(prefix), x, axis=1)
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
        tokens = Tokens(1) if self._first_only else self._folded.tokens(scope, site)
        shapes = [(tokens.total, width) for width in widths]
        for name, edit in self._folded.edits(scope, site, tokens).items():
            y = self._traced(name, f" at {site}", edit, (x, y), shapes)
        return y

    def _traced(self, name: str, where: str, function: Callable[..., Any], *inputs: Any) -> Value:
        try:
            return traced.per_image(self, function, *inputs)
        except traced.NoOnnxFormError as error:
            raise CannotFoldError(f"{name}, which uses JAX's {error}{where},") from None

    def _dense_site(self, scope: str, site: str, x: Value, layer: Tree) -> Value:
        return self._adapt(scope, site, x, self.dense(x, layer), layer["kernel"].shape)

    def _norm_site(self, scope: str, site: str, x: Value, layer: Tree, eps: float) -> Value:
        return self._adapt(scope, site, x, self.norm(x, layer, eps), layer["bias"].shape * 2)

    def _with_shallow_prompts(self, x: Value) -> Value:
        prompts = self._folded.trainable.get("prompts", {}).get("tokens")
        return x if prompts is None else self.op("Concat", x, self.for_each_image(prompts), axis=1)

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

        def branch(name: str, normed: Value, x: Value) -> Value:
            """A branch's last layer. LayerScale goes into its weights, unless PEFT lies between."""
            site, number = BRANCHES[name]
            layer, scale = layers[site], layers.get(f"scale{number}")
            if scale is not None and not self._tuning.peft_at(site, name):
                layer, scale = {key: value * scale for key, value in layer.items()}, None
            y = self._adapt(scope, name, normed, self._dense_site(scope, site, x, layer), widths)
            return y if scale is None else self.op("Mul", y, scale)

        normed = self._norm_site(scope, "norm1", x, layers["norm1"], shape.eps)
        mixed = self._attention(normed, self._prompts(x, index, shape), index, shape.attention)
        if class_only:
            x, normed, self._first_only = self.cut(x, 0, 1), self.cut(normed, 0, 1), True
        x = self.op("Add", x, branch("attention", normed, mixed))
        normed = self._norm_site(scope, "norm2", x, layers["norm2"], shape.eps)
        hidden = self._dense_site(scope, "fc1", normed, layers["fc1"])
        if shape.gated:
            gate, value = self._split(hidden, 2, shape.mlp_width)
            hidden = self.op("Mul", self.activate(gate, shape.activation), value)
        else:
            hidden = self.activate(hidden, shape.activation)
        x = self.op("Add", x, branch("mlp", normed, hidden))
        return self._adapt(scope, "stream", x, x, widths)

    def _split(self, x: Value, parts: int, width: int) -> list[Value]:
        return [self.cut(x, part * width, (part + 1) * width, axis=-1) for part in range(parts)]

    def _project(self, tokens: Value, scope: str, class_only: bool, scale: float) -> list[Value]:
        """The queries, times `scale`, and the keys and values."""
        layers = self._params[scope]
        if self._tuning.peft_at("qkv"):
            qkv = self._dense_site(scope, "qkv", tokens, layer_at(layers, "qkv"))
            query, key, value = self._split(qkv, 3, len(layers["query"]["bias"]))
            query = self.cut(query, 0, 1) if class_only else query
            return [self.op("Mul", query, scale), key, value]
        scaled = {name: weights * scale for name, weights in layers["query"].items()}
        query = self.dense(self.cut(tokens, 0, 1) if class_only else tokens, scaled)
        return [query, self.dense(tokens, layers["key"]), self.dense(tokens, layers["value"])]

    def _rotate(self, x: Value, rotary: Rotary, head: int) -> Value:
        """`x` is [B, N, H, E], with all of a block's tokens."""
        count = rotary.prefix + math.prod(rotary.grid) + self._tuning.shallow_length
        angles, signs = rotary.angles(count, head)[:, None], np.repeat([-1, 1], head // 2)
        across = self.take(x, np.roll(np.arange(head), head // 2), axis=3)
        turned = self.op("Mul", across, signs * np.sin(angles))
        return self.op("Add", self.op("Mul", x, np.cos(angles)), turned)

    def _prompts(self, entering: Value, index: int, shape: BlockShape) -> list[Value]:
        """The keys [B, H, E, M] and values [B, H, M, E] of any deep prompts of a block."""
        if not (length := self._tuning.prompt_length(index)):
            return []
        width = len(self._params[f"block{index}"]["query"]["bias"])

        def arranged(tokens: Any, part: int, order: tuple[int, ...]) -> Any:
            both = self._folded.prompt_keys_and_values(index, shape.eps, tokens)
            return both.reshape(length, 2, shape.attention.heads, -1)[:, part].transpose(order)

        names = " or ".join(name for name, _ in self._tuning.peft_at("prompts", "norm1", "qkv"))
        inputs = [entering], [(shape.tokens.total, width)]
        return [
            self._traced(
                names, " on prompts", functools.partial(arranged, part=n, order=to), *inputs
            )
            for n, to in enumerate([(1, 2, 0), (1, 0, 2)])
        ]

    def _attention(
        self, tokens: Value, prompts: list[Value], index: int, shape: AttentionShape
    ) -> Value:
        """In Swin, an axis of windows follows the batch's."""
        layers, windows = self._params[f"block{index}"], shape.windows
        width = len(layers["query"]["bias"])
        head, lead = width // shape.heads, (0, 1) if windows else (0,)
        keep, (rows, heads, last) = [0] * (len(lead) + 1), range(len(lead), len(lead) + 3)
        projected = self._project(tokens, f"block{index}", shape.class_only, head**-0.5)
        if windows:
            projected = [self.take(x, windows.members()) for x in projected]
            copies = 1, windows.count, 1, 1, 1
            prompts = [self.op("Expand", self.op("Unsqueeze", x, [1]), copies) for x in prompts]
        query, key, value = (self.reshape(x, *keep, shape.heads, head) for x in projected)
        if shape.rotary:
            query = query if shape.class_only else self._rotate(query, shape.rotary, head)
            key = self._rotate(key, shape.rotary, head)
        query, value = (self.transpose(x, *lead, heads, rows, last) for x in (query, value))
        key = self.transpose(key, *lead, heads, last, rows)
        if prompts:
            key = self.op("Concat", key, prompts[0], axis=-1)
            value = self.op("Concat", value, prompts[1], axis=-2)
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
