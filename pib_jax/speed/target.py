"""Compiles the real steps for a card that is not here."""

import contextlib
import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from pib_jax.engine.devices import Devices
from pib_jax.errors import UserError
from pib_jax.speed.cards import H100, Card
from pib_jax.structs import Tree

_CUDNN = {"major": 9, "minor": 22}
_CUDA = {"major": 12, "minor": 9}
# Autotuning needs the card. Without Triton, each product is a cuBLAS call, as it is in a run.
_COMPILER_OPTIONS = {"xla_gpu_autotune_level": "0", "xla_gpu_enable_triton_gemm": False}
_ANY_CUDA_KERNEL = "cu_threefry2x32_ffi"


@dataclasses.dataclass(frozen=True)
class AbsentDevices(Devices):
    """Devices that can only compile. What is put on them keeps its shape, and has no values."""

    pool: int = H100.pool
    present = False

    @property
    def memory(self) -> float:
        return self.pool

    def _put(self, tree: Tree, sharding: jax.NamedSharding) -> Tree:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype, sharding=sharding), tree
        )


class AssumedCards(AbsentDevices):
    """CPUs that pass for H100s. A step is built and traced as for those, with no CUDA package."""

    platform, _capability = "gpu", "9.0"


def require_compiler() -> None:
    """Call before JAX first touches a device. A GPU that is here stays unused."""
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    if not any("cuda" in plugin.name for plugin in plugins):
        raise UserError(
            "--target needs JAX's CUDA packages, though no GPU. In the checkout: "
            'pip install ".[cuda12]"'
        )
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    jax.config.update("jax_platforms", "cpu")


def absent_devices(card: Card, count: int = 1) -> AbsentDevices:
    target = {
        "platform_name": "CUDA",
        "device_description_str": card.name,
        "gpu_device_info": card.description,
        "dnn_version_info": _CUDNN,
        "runtime_version": _CUDA,
    }
    found = topologies.get_topology_desc(
        card.name, "cuda", target_config=_text_proto(target), topology=f"1x1x{count}"
    )
    return AbsentDevices(tuple(found.devices), card.pool)


def _text_proto(fields: Mapping[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_text_proto(value)} }}" if isinstance(value, Mapping) else f"{name}: {value!r}"
        for name, value in fields.items()
    )


@contextlib.contextmanager
def assumed_cudnn() -> Iterator[None]:
    """Lets JAX trace and lower cuDNN's attention, with all its checks, where there is no cuDNN."""
    version = 10_000 * _CUDNN["major"] + 100 * _CUDNN["minor"]
    place = "jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version"
    with mock.patch(place, lambda: version):
        yield


def compile_step(step: Any, arguments: tuple[Any, ...]) -> Any:
    """cuDNN builds its kernels on the card, so a call of the same signature stands in for it."""
    with assumed_cudnn():
        step.lower(*arguments)
    jax.clear_caches()  # Or the blocks would keep the traces that they just made.
    try:
        stand_in = functools.partial(_stand_in, jax.nn.dot_product_attention)
        with mock.patch("jax.nn.dot_product_attention", stand_in):
            return step.lower(*arguments).compile(_COMPILER_OPTIONS)
    finally:
        jax.clear_caches()


def _stand_in(original: Any, *qkv: jax.Array, **options: Any) -> jax.Array:
    return _attention(*qkv) if options["implementation"] == "cudnn" else original(*qkv, **options)


def _call(like: list[Any], *operands: jax.Array) -> Any:
    results = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in like]
    return jax.ffi.ffi_call(_ANY_CUDA_KERNEL, results)(*operands)


@jax.custom_vjp
def _attention(query: jax.Array, key: jax.Array, value: jax.Array) -> jax.Array:
    return _call([query], query, key, value)[0]


def _forward(query: jax.Array, key: jax.Array, value: jax.Array) -> Any:
    images, queries, heads, _ = query.shape
    logsumexp = jax.ShapeDtypeStruct((images, heads, queries), np.float32)
    mixed, logsumexp = _call([query, logsumexp], query, key, value)
    return mixed, (query, key, value, logsumexp, mixed)


_attention.defvjp(_forward, lambda saved, grad: tuple(_call(saved[:3], *saved, grad)))
