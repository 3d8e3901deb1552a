"""Times the contenders of a case in turns, so that a busy moment slows them all alike."""

import contextlib
import dataclasses
import logging
import statistics
from collections.abc import Iterable
from typing import Any

from pib_jax.speed import workers
from pib_jax.speed.cases import Case

logger = logging.getLogger(__name__)

_TURN_SECONDS = 0.5  # A turn takes at least this long, however quick a step is.


class _Timed:
    """A contender that has compiled, and its turns so far."""

    def __init__(self, worker: workers.Worker) -> None:
        self.worker, self.seconds = worker, list[float]()
        self._first = worker.call(workers.seconds_per_step, 1)

    def take_turn(self) -> None:
        # The first step after a wait finds its memory cold, as no step of a real run does.
        steps = max(1, round(_TURN_SECONDS / self.worker.call(workers.seconds_per_step, 1)))
        self.seconds.append(self.worker.call(workers.seconds_per_step, steps))

    def summary(self, batch_size: int) -> dict[str, Any]:
        return {
            "images_per_second": batch_size / statistics.median(self.seconds),
            "slowest_images_per_second": batch_size / max(self.seconds),
            "fastest_images_per_second": batch_size / min(self.seconds),
            "compile_seconds": max(self._first - statistics.median(self.seconds), 0.0),
            **self.worker.call(workers.describe),
        }


def measure_group(
    cases: list[Case], machine: dict[str, Any], peers: Iterable[str], rounds: int
) -> list[dict[str, Any]]:
    """A row for each case. `peers` ("eager", "compiled") run the first one too."""
    with contextlib.ExitStack() as running:

        def start(function: Any, *arguments: Any) -> _Timed:
            worker = running.enter_context(workers.Worker())
            worker.call(function, *arguments)
            return _Timed(worker)

        ours = [start(workers.start_ours, case) for case in cases]
        vit = ours[0].worker.call(workers.describe)["vit"]
        on_gpu, rivals = machine["hardware"]["platform"] == "gpu", {}
        for form in peers if vit else ():
            try:
                rivals[form] = start(workers.start_peer, cases[0], vit, on_gpu, form == "compiled")
            except Exception as error:  # torch.compile needs a C++ compiler, or Triton.
                if form != "compiled":
                    raise
                logger.warning("torch.compile does not work here: %.200s", error)
        everyone = [*ours, *rivals.values()]
        for turn in range(rounds):
            for timed in everyone[:: -1 if turn % 2 else 1]:
                timed.take_turn()
        rows = [_row(case, timed) for case, timed in zip(cases, ours, strict=True)]
        if rivals:
            forms = {form: timed.summary(cases[0].batch_size) for form, timed in rivals.items()}
            rows[0]["peers"] = forms
            rows[0]["peer_images_per_second"] = max(f["images_per_second"] for f in forms.values())
        return rows


def _row(case: Case, timed: _Timed) -> dict[str, Any]:
    row = dataclasses.asdict(case) | timed.summary(case.batch_size)
    del row["vit"]
    operations = row.pop("operations")
    counted = case.method in ("vpt", "pib", "pib_routed")  # The count leaves PEFT weights out.
    return row | {"gflops": operations * row["images_per_second"] / 1e9 if counted else None}


def set_shares(report: dict[str, Any], measured_again: dict[str, Any]) -> None:
    """Relates each case to the best matrix rate seen so far."""
    machine = report["machine"]
    best = machine["matrix_gflops"] = max(machine["matrix_gflops"], measured_again["matrix_gflops"])
    for row in report["cases"]:
        row["share_of_matrix_rate"] = row["gflops"] and row["gflops"] / best


def format_report(report: dict[str, Any]) -> str:
    machine, rows = report["machine"], report["cases"]
    lines = [
        f"{machine['hardware']['device']}, {machine['precision']}, "
        f"jax {machine['versions']['jax']}; matrix rate {machine['matrix_gflops']:,.0f} GFLOP/s",
        "Images per second, as median (slowest to fastest round)",
    ]
    for row in rows:
        share = row["share_of_matrix_rate"]
        lines.append(f"\n{Case.of(row).title}")
        lines.append(_line("pib_jax", row) + (f"  {share:.0%} of the matrix rate" if share else ""))
        rival = "peft" if row["recipe"] == "tuned" else "PyTorch"
        lines.extend(_line(f"{rival}, {form}", peer) for form, peer in row.get("peers", {}).items())
        if "peers" in row:
            ratio = row["images_per_second"] / row["peer_images_per_second"]
            lines.append(f"  {ratio:.2f} times the speed of the faster PyTorch form")
    if (cost := report["regulariser_cost"]) is not None:
        lines.append(f"\nThe regularisers take {cost:+.1%} time over vpt with the same blocks.")
    return "\n".join(lines)


def _line(name: str, row: dict[str, Any]) -> str:
    rates = (row[f"{which}images_per_second"] for which in ("", "slowest_", "fastest_"))
    return (
        f"  {name:<18}{'{:8.2f} ({:.2f} to {:.2f})'.format(*rates)}"
        f"  compile {row['compile_seconds']:5.1f} s  peak {row['peak_memory_mb']:6,} MB"
    )
