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
    launch_seconds: float = 2e-6

    @property
    def pool(self) -> int:
        """The bytes that JAX takes for itself."""
        return int(0.75 * self.description["device_memory_size"])


def _described(
    capability: tuple[int, int],
    cores: int,
    fpus: int,
    ghz: float,
    threads: int,
    shared_kb: int,
    cache_mb: int,
    memory_mb: int,
    bandwidth: float,
) -> dict[str, Any]:
    """From the data sheet. `fpus`, `threads` and `shared_kb` are those of one core."""
    reserved_kb = capability[0] >= 8
    return {
        "cuda_compute_capability": dict(zip(("major", "minor"), capability, strict=True)),
        "core_count": cores,
        "fpus_per_core": fpus,
        "clock_rate_ghz": ghz,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": (shared_kb - reserved_kb) << 10,
        "shared_memory_per_core": shared_kb << 10,
        "l2_cache_size": cache_mb << 20,
        "device_memory_size": memory_mb << 20,
        "memory_bandwidth": int(bandwidth),
    }


H100 = Card(
    "NVIDIA H100",
    _described((9, 0), 132, 128, 1.98, 2048, 228, 50, 81_110, 3352.32e9),
    bytes_per_second=2.8e12,
    product_rates={"bf16": 700e12, "tf32": 350e12, "f32": 50e12},
    attention_rate=300e12,
)

CARDS = {
    "h100": H100,
    "a100": Card(
        "NVIDIA A100 80 GB",
        _described((8, 0), 108, 64, 1.41, 2048, 164, 40, 81_050, 2039e9),
        bytes_per_second=1.7e12,
        product_rates={"bf16": 250e12, "tf32": 125e12, "f32": 18e12},
        attention_rate=130e12,
    ),
    "rtx4090": Card(
        "NVIDIA RTX 4090",
        _described((8, 9), 128, 128, 2.52, 1536, 100, 72, 24_200, 1008e9),
        bytes_per_second=900e9,
        product_rates={"bf16": 160e12, "tf32": 80e12, "f32": 55e12},
        attention_rate=120e12,
    ),
    "rtx4060": Card(
        "NVIDIA RTX 4060",
        _described((8, 9), 24, 128, 2.46, 1536, 100, 24, 7_800, 272e9),
        bytes_per_second=245e9,
        product_rates={"bf16": 29e12, "tf32": 14.5e12, "f32": 10e12},
        attention_rate=22e12,
    ),
    "t4": Card(  # It has neither bfloat16 nor TF32, and its 70 watts hold it far below its peak.
        "NVIDIA T4",
        _described((7, 5), 40, 64, 1.59, 1024, 64, 4, 14_900, 320e9),
        bytes_per_second=250e9,
        product_rates=dict.fromkeys(("bf16", "tf32", "f32"), 5e12),
        attention_rate=5e12,
    ),
}
