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

LIKELY = (1.2, 2.5)
"""A step's real time, over the model's. Published runs of ViT-B/16 span this range.

Each line has the published images per second, and then our best case for the same work:

    RTX 4090, 16-bit inference at batch 1,024   3,376 compiled, 2,993 eager   3,988
        github.com/huggingface/pytorch-image-models at 90cae8c, results/
    A100 and T4, float32 inference at batch 16  400 and 99                    510 and 133
        github.com/huggingface/transformers at 0559c47, perf_torch_compile.md
    A100 and H100, full bfloat16 training       900 and 1,459                 1,611 and 3,626
        github.com/NVIDIA/JAX-Toolbox at 00eff41, rosetta/projects/vit

The training runs include loading and the traffic between cards. The rates of the A100, RTX 4090 and
T4 were assumed with these runs in view, so they are no independent test.
"""


def forecast(case: Case, card: Card, hlo: Path | None) -> dict[str, Any]:
    """Compiles the case's step, and saves its optimised HLO in the folder `hlo`."""
    ours, began = Ours(case, devices=target.absent_devices(card)), time.perf_counter()
    compiled = target.compile_step(*ours.call())
    seconds = time.perf_counter() - began
    text, memory = compiled.as_text(), compiled.memory_analysis()
    if hlo:
        model = f"-{Path(case.backbone).name}" * (case.recipe != "paper")
        outputs.write(hlo / f"{case.kind}-{case.method}-{case.prompt_length}{model}.txt", text)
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
        "likely_milliseconds": [share * sum(parts.values()) for share in LIKELY],
        "milliseconds_by_part": parts,
        "kernels": len(kernels),
        "gigabytes_moved": sum(kernel.bytes for kernel in kernels) / 1e9,
        "remat": case.kind == "train" and ours.engine.model.tuning.kernels.remat,
        "memory_mb": (held + memory.temp_size_in_bytes) >> 20,
        "compile_seconds": seconds,
    }


def format_forecast(report: dict[str, Any], card: Card) -> str:
    rows, pool = report["cases"], card.pool >> 20
    lines = [
        f"Forecast for one {card.name}, from the steps that jax {report['jax']} compiled for it. "
        "Nothing was measured."
    ]
    for row in rows:
        parts = ", ".join(f"{part} {ms:.1f}" for part, ms in row["milliseconds_by_part"].items())
        quick, slow = row["likely_milliseconds"]
        least, most = (1e3 * row["batch_size"] / ms for ms in (slow, quick))
        lines += [
            f"\n{Case.of(row).title}",
            f"  likely {quick:.1f} to {slow:.1f} ms a step: {least:,.0f} to {most:,.0f} images/s",
            f"  at best {row['milliseconds']:.1f} ms ({parts}), in {row['precision']} with "
            f"{row['attention']} attention" + ", recomputing each block" * row["remat"],
            f"  {row['gigabytes_moved']:.1f} GB moved by {row['kernels']} kernels; needs "
            f"{row['memory_mb']:,} MB, "
            + ("more than" if row["memory_mb"] > pool else "of")
            + f" the {pool:,} that JAX takes on this card",
        ]
    return "\n".join(lines)
