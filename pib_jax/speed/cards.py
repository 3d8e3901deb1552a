"""The cards that a step can be compiled for without one. Imports no JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    description: Mapping[str, Any]  # XLA's GpuDeviceInfoProto.
    # What a kernel is assumed to reach, which is less than the data sheet's peak.
    bytes_per_second: float
    product_rates: Mapping[str, float]  # Operations per second, by the operands' type.
    attention_rate: float
    launch_seconds: float


H100 = Card(
    "NVIDIA H100",
    {
        "cuda_compute_capability": {"major": 9},
        "core_count": 132,
        "fpus_per_core": 128,
        "clock_rate_ghz": 1.98,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": 227 << 10,
        "shared_memory_per_core": 228 << 10,
        "l2_cache_size": 50 << 20,
        "device_memory_size": 85_049_802_752,
        "memory_bandwidth": 3_352_320_000_000,
    },
    bytes_per_second=2.8e12,
    product_rates={"bf16": 700e12, "tf32": 350e12, "f32": 50e12},
    attention_rate=300e12,
    launch_seconds=2e-6,
)

CARDS = {"h100": H100}
