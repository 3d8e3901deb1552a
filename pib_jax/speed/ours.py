"""pib_jax's own training and evaluation steps, on random pixels."""

import dataclasses
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pib_jax.data.dataset import ArraySource
from pib_jax.engine.devices import Devices, first_copy
from pib_jax.engine.machine import describe_machine, explain_out_of_memory, peak_memory_mb
from pib_jax.engine.model import make_eval_step
from pib_jax.models.backbone import Backbone, load_backbone, published_architecture, random_backbone
from pib_jax.models.kernels import Kernels
from pib_jax.models.published import BACKBONES
from pib_jax.models.vit import ViTSpec
from pib_jax.pipeline import assemble
from pib_jax.pipeline.model import build_engine, build_loading
from pib_jax.pipeline.request import run_config
from pib_jax.speed.cases import CLASSES, Case
from pib_jax.structs import Batch
from pib_jax.train import stacks
from pib_jax.train.initial import initial_trainable
from pib_jax.train.step import initial_state, make_train_step, send_constants, send_state

# Most runs shift their images in the step. The prompts' starting values change no speed.
_AS_PLANNED = {"auto": (), "data.shift": 0.08, "model.prompt_init": "normal"}


def _backbone(case: Case, heads: int) -> Backbone:
    """Speed does not depend on the weights' values, so a short name needs no download."""
    if case.backbone not in BACKBONES:
        return load_backbone(case.backbone, heads)
    return random_backbone(published_architecture(case.backbone), case.image_size)


class Ours:
    """Runs on one device, as the baseline does."""

    def __init__(
        self,
        case: Case,
        settings: dict[str, Any] | None = None,
        devices: Devices | None = None,
        images: tuple[np.ndarray, np.ndarray] | None = None,
    ) -> None:
        config = run_config(
            {
                **({"recipe": "tuned", **_AS_PLANNED} if case.recipe == "tuned" else {}),
                "method": case.method,
                "data.source": "demo/digits",
                "data.image_size": case.image_size,
                "model.prompt_length": case.prompt_length,
                "train.batch_size": case.batch_size,
                "train.precision": case.precision,
                "train.attention": case.attention,
                "train.layer_metrics": False,
                **(settings or {}),
            }
        )
        self._case, self._devices = case, (devices := devices or Devices.choose(1))
        assemble.check_early(config, devices)
        backbone = _backbone(case, config.model.heads)
        self.engine = engine = build_engine(config, backbone, CLASSES, devices)
        # With the last block whole for every method, methods differ by their losses alone.
        spec = assemble.build_step_spec(config, engine.model)
        self.spec = spec = dataclasses.replace(spec, whole_last_block=True)
        pixels, labels = images or case.batch()
        self._batch = Batch(pixels, labels, np.ones(len(labels), bool))
        loading, start = build_loading(config, devices), assemble.build_start(config, spec)
        trainable = initial_trainable(engine, loading, start, ArraySource(pixels, labels))
        kernel = np.random.default_rng(0).normal(0, 0.02, trainable["head"]["kernel"].shape)
        trainable["head"]["kernel"] = kernel.astype(np.float32)  # Zeros would pass no gradient.
        hyper = assemble.build_hyper(config, spec, 1000)._replace(ramp_steps=np.int32(0))
        self._state = send_state(spec, hyper, initial_state(spec, hyper, trainable), devices)
        self._constants, self._trainable = send_constants(engine, hyper), devices.place(trainable)
        self.report: Any = None

    def call(self) -> tuple[Any, tuple[Any, ...]]:
        """The pmapped step, and its next arguments."""
        model, devices = self.engine.model, self._devices
        frozen, batch = self.engine.frozen, devices.split(self._batch)
        if self._case.kind == "eval":
            return make_eval_step(model, devices), (frozen, self._trainable, batch)
        return make_train_step(self.spec, devices), (self._state, self._constants, batch)

    def run(self, steps: int) -> None:
        with explain_out_of_memory():
            for _ in range(steps):
                step, arguments = self.call()
                if self._case.kind == "eval":
                    self.report = step(*arguments)
                else:
                    self._state, self.report = step(*arguments)
            jax.block_until_ready(self.report)

    def state(self) -> Any:
        return stacks.plain(first_copy(self._state))

    def choices(self) -> dict[str, str]:
        return {"precision": self.engine.precision, "attention": self.engine.attention}

    def describe(self) -> dict[str, Any]:
        case, architecture = self._case, self.engine.model.architecture
        each = self.engine.backbone.operations(case.image_size, case.prompt_length)
        return {
            "peak_memory_mb": peak_memory_mb(self._devices),
            **self.choices(),
            "operations": each.evaluation if case.kind == "eval" else each.training,
            "vit": vars(architecture) if _has_a_peer(architecture) else None,
        }


def _has_a_peer(spec: Any) -> bool:
    """The PyTorch baseline is a plain ViT, with or without LayerScale."""
    if not isinstance(spec, ViTSpec):
        return False
    shape = spec.width, spec.depth, spec.heads, spec.mlp_width, spec.patch
    return spec == ViTSpec(*shape, spec.eps, spec.gelu, spec.layer_scale)


def measure_machine(precision: str) -> dict[str, Any]:
    """The hardware, and the best rate that it reaches on one large matrix product."""
    devices = Devices.choose(1)
    if precision == "auto":
        precision = "bfloat16" if devices.fast_bfloat16 else "float32"
    multiply = jax.jit(Kernels(jnp.dtype(precision)).matmul)
    best, key = 0.0, jax.random.key(0)
    for side in (768, 1536) if devices.platform == "cpu" else (4096, 8192):
        matrix = jax.random.normal(key, (side, side), jnp.dtype(precision))
        for _ in range(8):
            began = time.perf_counter()
            jax.block_until_ready([multiply(matrix, matrix) for _ in range(4)])
            best = max(best, 4 * 2 * side**3 / (time.perf_counter() - began))
    return {**describe_machine(devices), "precision": precision, "matrix_gflops": best / 1e9}
