"""The devices of a run: choosing them, and moving arrays to and from them."""

import dataclasses
import functools
import math
import os
import platform
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pib_jax.engine.forks import refuse_fork
from pib_jax.engine.runtime import compiler_options, cpu_info
from pib_jax.errors import UserError
from pib_jax.structs import Tree

AXIS = "devices"

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_AMD_WITH_BFLOAT16 = re.compile(r"gfx(908|90a|9[4-9]|1[1-9]\d\d)")  # From CDNA and RDNA 3 on.


@dataclasses.dataclass(frozen=True)
class Devices:
    local: tuple[Any, ...]
    present = True  # Whether they can compute. Those of a forecast only compile.

    @classmethod
    def choose(cls, count: int = 0) -> "Devices":
        """The first `count` devices of this process; 0 is all."""
        refuse_fork()
        local = jax.local_devices()
        if count > len(local):
            raise UserError(f"train.devices is {count}, but JAX sees {len(local)} here.")
        if 0 < count < len(local) and jax.process_count() > 1:
            raise UserError("Across hosts, every device takes part. Leave train.devices at 0.")
        return cls(tuple(local[: count or None]))

    @classmethod
    def for_inference(cls, one: bool) -> "Devices":
        """If this starts JAX, it takes a card's memory as it is needed, not most of it at once."""
        unset = _PREALLOCATE not in os.environ
        os.environ.setdefault(_PREALLOCATE, "false")
        try:
            refuse_fork()
            return cls.choose(int(one and jax.process_count() == 1))
        finally:
            if unset:
                del os.environ[_PREALLOCATE]

    @property
    def count(self) -> int:
        """Over all processes."""
        return len(self.local) * jax.process_count()

    @property
    def shard(self) -> tuple[int, int]:
        """Which share of a batch this process loads, and of how many."""
        return jax.process_index(), jax.process_count()

    @property
    def platform(self) -> str:
        return str(self.local[0].platform)

    @property
    def name(self) -> str:
        if self.platform != "cpu":
            return str(self.local[0].device_kind)
        return cpu_info().get("model name") or platform.processor() or platform.machine()

    @property
    def memory(self) -> float:
        """The bytes that JAX may use on each. A CPU names no limit."""
        return float((self.local[0].memory_stats() or {}).get("bytes_limit", math.inf))

    @property
    def fast_bfloat16(self) -> bool:
        if self.platform == "cpu":
            flags = set((cpu_info().get("flags") or "").split())
            return bool(flags & {"avx512_bf16", "amx_bf16"})
        amd = _AMD_WITH_BFLOAT16.match(self._capability)
        return self.platform == "tpu" or self.has_cudnn_attention or bool(amd)

    @property
    def has_amx(self) -> bool:
        """Intel's matrix units, beside which a CPU's time goes on moving activations."""
        return self.platform == "cpu" and "amx_bf16" in cpu_info().get("flags", "").split()

    @property
    def has_cudnn_attention(self) -> bool:
        """True from NVIDIA's Ampere on, which also brought bf16."""
        major = self._capability.split(".")[0]
        return self.platform == "gpu" and major.isdigit() and int(major) >= 8

    @property
    def _capability(self) -> str:
        """Such as 9.0 for an NVIDIA card, and gfx942 for AMD's."""
        return str(getattr(self.local[0], "compute_capability", ""))

    def round_up(self, batch_size: int) -> int:
        """The nearest size, upward, that the devices can share."""
        return -(-batch_size // self.count) * self.count

    def pmap(
        self,
        function: Callable[..., Any],
        in_axes: tuple[int | None, ...] = (0,),
        out_axes: int | None = 0,
        donated: tuple[int, ...] = (),
    ) -> Any:
        """On one host it is called through `jit`, which cannot join the arrays of several.

        That spares pmap's Python code for each argument, and takes options for the compiler.
        """
        axes: Any = {"in_axes": in_axes, "out_axes": out_axes}
        if jax.process_count() > 1:
            return jax.pmap(function, AXIS, **axes, donate_argnums=donated)
        shardings = {0: self._sharding(AXIS), None: self._sharding()}
        mapped = jax.pmap(function, AXIS, devices=self.local, **axes)
        # Given `mapped` itself, jit would take over its `lower`, which knows nothing of these.
        return jax.jit(
            functools.wraps(function)(lambda *arguments: mapped(*arguments)),
            in_shardings=tuple(shardings[axis] for axis in in_axes),
            out_shardings=shardings[out_axes],
            donate_argnums=donated,
            compiler_options=compiler_options(),
        )

    def connect(self) -> None:
        """Opens the links between hosts while they are in step.

        Left to the first training step, a host that compiles 30 s longer than another is given up.
        """
        if jax.process_count() > 1:
            first_copy(self.pmap(lambda one: jax.lax.psum(one, AXIS))(self.replicate(np.int32(1))))

    def place(self, tree: Tree) -> Tree:
        """A copy on each device, for an argument with `in_axes=None`: never copied again."""
        return self._put(tree, self._sharding())

    def replicate(self, tree: Tree) -> Tree:
        """A copy on each device, along a new leading axis."""
        copies = len(self.local)
        stacked = jax.tree.map(lambda leaf: np.stack([np.asarray(leaf)] * copies), tree)
        return self._put(stacked, self._sharding(AXIS))

    def split(self, tree: Tree) -> Tree:
        """Deals this process's share of a batch out to its devices."""
        parts = jax.tree.map(lambda x: x.reshape(len(self.local), -1, *x.shape[1:]), tree)
        return self._put(parts, self._sharding(AXIS))

    def _put(self, tree: Tree, sharding: jax.NamedSharding) -> Tree:
        refuse_fork()
        return jax.device_put(tree, sharding)

    def _sharding(self, *axes: str) -> jax.NamedSharding:
        # With pmap's own axis name, the step's inputs look like its outputs and it compiles once.
        return jax.NamedSharding(jax.sharding.Mesh(np.array(self.local), (AXIS,)), jax.P(*axes))


def first_copy(tree: Tree) -> Tree:
    """NumPy arrays of a result that is the same on every device. They outlive a donation."""
    return jax.tree.map(lambda leaf: np.array(np.asarray(leaf.addressable_data(0))[0]), tree)
