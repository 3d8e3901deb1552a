"""`pib speed --target`: what each case would cost on a card that is not here."""

import dataclasses
import time
from pathlib import Path
from typing import Any

from pib_jax import outputs
from pib_jax.speed import roofline, target
from pib_jax.speed.cards import Card
from pib_jax.speed.cases import Case
from pib_jax.speed.ours import Ours


def forecast(case: Case, card: Card, hlo: Path | None) -> dict[str, Any]:
    """Compiles the case's step, and saves its optimised HLO in the folder `hlo`."""
    ours, began = Ours(case, devices=target.absent_devices(card)), time.perf_counter()
    compiled = target.compile_step(*ours.call())
    seconds = time.perf_counter() - began
    text, memory = compiled.as_text(), compiled.memory_analysis()
    if hlo:
        outputs.write(hlo / f"{case.kind}-{case.method}-{case.prompt_length}.txt", text)
    kernels = list(roofline.kernels(text, card))
    parts = {
        part: 1e3 * sum(kernel.seconds for kernel in kernels if kernel.part == part)
        for part in roofline.PARTS
    }
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {
        **dataclasses.asdict(case),
        **ours.choices(),
        "forecast": True,
        "images_per_second": 1e3 * case.batch_size / sum(parts.values()),
        "milliseconds": sum(parts.values()),
        "milliseconds_by_part": parts,
        "kernels": len(kernels),
        "gigabytes_moved": sum(kernel.bytes for kernel in kernels) / 1e9,
        "memory_mb": (held + memory.temp_size_in_bytes) >> 20,
        "compile_seconds": seconds,
    }


def format_forecast(report: dict[str, Any], card: Card) -> str:
    rows, capacity = report["cases"], card.description["device_memory_size"] >> 20
    lines = [
        f"Forecast for one {card.name}, from the steps that jax {report['jax']} compiled for it. "
        "Nothing was measured.",
        f"{rows[0]['backbone']}, {rows[0]['image_size']} px, batch {rows[0]['batch_size']}, "
        f"{rows[0]['precision']}, {rows[0]['attention']} attention",
    ]
    for row in rows:
        parts = ", ".join(f"{part} {ms:.1f}" for part, ms in row["milliseconds_by_part"].items())
        lines += [
            f"\n{row['kind']} {row['method']}, {row['prompt_length']} prompts",
            f"  forecast {row['milliseconds']:.1f} ms a step ({parts}), "
            f"{row['images_per_second']:,.0f} images/s",
            f"  {row['gigabytes_moved']:.1f} GB moved by {row['kernels']} kernels; "
            f"needs {row['memory_mb']:,} MB of memory"
            + (f", more than the card's {capacity:,}" if row["memory_mb"] > capacity else ""),
        ]
    return "\n".join(lines)
