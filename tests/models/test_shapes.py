"""Rectangles, tiles and the patch head, in the model and in ONNX."""

import dataclasses

import jax
import numpy as np
import onnxruntime
import pytest
import toys
from scipy.special import logsumexp, softmax

from pib_jax import extend
from pib_jax.config.keys import check_setting
from pib_jax.data.loading.transforms import Transform
from pib_jax.export import onnx_model
from pib_jax.export.fold import fold
from pib_jax.inputs import InputSpec
from pib_jax.methods.convpass import Convpass
from pib_jax.models.backbone import random_backbone
from pib_jax.models.classifier import Classifier
from pib_jax.train import crops

VIT = extend.ViTSpec(width=16, depth=2, heads=2, mlp_width=24, patch=4)
ROTARY = dataclasses.replace(VIT, registers=2, rotary_base=100.0)
SWIN = extend.SwinSpec(8, (1, 1), (1, 2), (2, 2), patch=2)


def built(spec, input, by_patch=False, **tuning):
    model = Classifier(
        spec, extend.Tuning(**tuning), 3, input, (0.5,) * 3, (0.3,) * 3, None, by_patch
    )
    rng = np.random.default_rng(0)
    trainable = jax.tree.map(lambda x: np.float32(rng.normal(0, 0.3, x.shape)), model.init(0))
    pixels = rng.integers(0, 256, (3, *input.shape), np.uint8)
    return model, random_backbone(spec, input.tile.size).params, trainable, pixels


@pytest.mark.parametrize("spec", [VIT, SWIN], ids=["vit", "swin"])
def test_tiles_give_what_each_gives_alone(spec):
    model, *weights, pixels = built(spec, InputSpec("16x24", 8), True, prompt_lengths=(2, 2))
    whole, alone = (
        jax.jit(model.apply)(*weights, pixels),
        dataclasses.replace(model, input=InputSpec(8)),
    )
    parts = [
        [jax.jit(alone.apply)(*weights, pixels[:, y : y + 8, x : x + 8]) for x in (0, 8, 16)]
        for y in (0, 8)
    ]
    np.testing.assert_allclose(
        whole.features, np.mean([[p.features for p in row] for row in parts], (0, 1)), atol=1e-5
    )

    def scores(output):
        tokens = np.float64(output.layers[-1].tokens[:, -4:])
        tokens = (tokens - tokens.mean(-1, keepdims=True)) / tokens.std(-1, keepdims=True)
        head = weights[1]["head"]
        return (tokens @ head["kernel"] + head["bias"]).reshape(3, 2, 2, 3)

    expected = np.concatenate([np.concatenate([*map(scores, row)], 2) for row in parts], 1)
    np.testing.assert_allclose(
        model.patch_scores(weights[1], whole.layers[-1]), expected, atol=1e-4
    )
    np.testing.assert_allclose(whole.logits, logsumexp(expected, (1, 2)) - np.log(24), atol=1e-4)


@pytest.mark.parametrize(
    ("spec", "input", "by_patch", "tuning"),
    [
        (VIT, InputSpec("8x20"), False, {"peft": (("convpass", Convpass()),)}),
        (ROTARY, InputSpec("20x8"), True, {"prompt_lengths": (2, 2)}),
        (VIT, InputSpec("24x16", 12), False, {"shallow_length": 2, "mean_token": True}),
        (VIT, InputSpec("8x36", 12), True, {"prompt_lengths": (2, 0), "shallow_length": 0}),
        (SWIN, InputSpec("16x24", 8), True, {"prompt_lengths": (2, 2)}),
    ],
)
def test_onnx_gives_the_same_scores(spec, input, by_patch, tuning):
    model, *weights, pixels = built(spec, input, by_patch, **tuning)
    output = jax.jit(model.apply)(*weights, pixels)
    graph = onnx_model.build(fold(dataclasses.replace(model, temperature=2.0), *weights))
    chances, features, *heat = onnxruntime.InferenceSession(graph.SerializeToString()).run(
        None, {"image": pixels}
    )
    np.testing.assert_allclose(chances, softmax(output.logits / 2, axis=1), atol=1e-5)
    np.testing.assert_allclose(features, output.features, atol=1e-4)
    assert len(heat) == by_patch
    for scores in heat:
        np.testing.assert_allclose(
            scores, model.patch_scores(weights[1], output.layers[-1]), atol=1e-4
        )


def test_a_rectangle_gets_half_turns_and_shifts_by_each_side():
    turns, flips = Transform(InputSpec("8x4"), "d4").symmetry(np.arange(8))
    assert sorted(set(zip(turns.tolist(), flips.tolist(), strict=True))) == [
        (0, 0),
        (0, 1),
        (2, 0),
        (2, 1),
    ]
    image = np.zeros((40, 10, 3), np.uint8)
    image[..., 0], image[..., 1] = np.indices((40, 10))
    moved = crops.shifted(
        np.stack([image] * 200), jax.random.split(jax.random.key(0), 200), np.array([4, 1])
    )
    assert [set(np.asarray(moved[:, 20, 5, axis]).tolist()) for axis in (0, 1)] == [
        {*range(16, 25)},
        {4, 5, 6},
    ]


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ("420x168", "420x168"),
        (" 420 X 168", "420x168"),
        ("420×168", "420x168"),
        ((84, 84), 84),
        ("224", 224),
    ],
)
def test_a_size_as_people_write_it(given, size):
    assert check_setting("data.image_size", given) == size


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.image_size": "32,16"}, "HEIGHTxWIDTH"),
        ({"data.image_size": "32x16x3"}, "HEIGHTxWIDTH"),
        ({"data.image_size": "32x0"}, "at least 1"),
        ({"data.image_size": "36x16"}, "Use 32x16 or 40x16"),
        ({"data.image_size": "32x16", "data.augment": "rrc"}, "crops squares"),
        ({"data.image_size": "40x16", "data.tile_size": 32}, "such as 32x16"),
        ({"model.patch_head": True, "train.solve_head": True}, "needs the linear head"),
    ],
)
def test_a_shape_that_cannot_work_is_refused(toy_settings, tmp_path, refused, changes, message):
    assert message in refused(*toys.flags(toy_settings | changes, tmp_path))


def test_swin_takes_only_squares(toy_settings, swin, tmp_path, refused):
    changes = {"model.backbone": swin, "data.image_size": "32x16"}
    assert "Only a ViT takes a rectangle" in refused(*toys.flags(toy_settings | changes, tmp_path))
