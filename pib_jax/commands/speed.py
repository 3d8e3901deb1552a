"""Measure this machine's training and evaluation speed, optionally beside PyTorch."""

import argparse
import dataclasses
import importlib.util
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import METHODS
from pib_jax.config.values import Key
from pib_jax.errors import RunError, UserError
from pib_jax.storage import write_json

if TYPE_CHECKING:
    from pib_jax.speed.cases import Case

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer", action="store_true", help="add the PyTorch baseline (needs the `peer` extra)")
    add("--no_compile", action="store_true", help="do not also try it under torch.compile")
    add("--output", type=Path, metavar="FILE.json", help="also save the figures")
    add("--backbone", default="vit_b16_in21k", help="a short name (random weights) or a path")
    add("--method", default="pib_routed", choices=METHODS)
    add("--image_size", default="224")
    add("--batch_size", default="8")
    add("--train_prompts", default="10,50,200", help="prompt lengths to time training at")
    add("--eval_prompts", default="50", help="the same for evaluation; either may be empty")
    add("--precision", default="auto", choices=KEYS["train.precision"].choices)
    add("--rounds", default="4", help="timed turns of each contender")
    add("--agreement", action="store_true", help="instead, check bfloat16 and cuDNN for accuracy")


def run(args: argparse.Namespace) -> int:
    from pib_jax.speed import measure, workers
    from pib_jax.speed.cases import Case
    from pib_jax.train import runtime

    lengths = Key((), "", item=int, least=1)
    plan = [
        (kind, length)
        for kind, given in (("train", args.train_prompts), ("eval", args.eval_prompts))
        for length in lengths.check(f"--{kind}_prompts", given)
    ]
    rounds = Key(0, "", least=1).check("--rounds", args.rounds)
    sizes = (
        check_setting("data.image_size", args.image_size),
        check_setting("train.batch_size", args.batch_size),
    )
    _check(args, plan)
    runtime.choose_cpu_kernels()
    if args.agreement:
        return _agreement(Case("train", args.method, args.backbone, *sizes, plan[0][1], "auto"))
    with workers.Worker() as worker:
        machine = worker.call(workers.measure_machine, args.precision)
    peers = ("eager", "compiled")[: 1 if args.no_compile else 2] if args.peer else ()
    trained = sorted(length for kind, length in plan if kind == "train")
    report: dict[str, Any] = {"format_version": measure.SPEED_FORMAT, "machine": machine}
    report |= {"cases": [], "regulariser_cost": None}
    for kind, length in plan:
        logger.info("Timing %s with %d prompts.", kind, length)
        group = [Case(kind, args.method, args.backbone, *sizes, length, machine["precision"])]
        if kind == "train" and args.method == "pib_routed" and length == trained[len(trained) // 2]:
            group.append(dataclasses.replace(group[0], method="vpt"))
        rows = measure.measure_group(group, machine, peers, rounds)
        if len(rows) > 1:
            regularised, plain = (row["images_per_second"] for row in rows)
            report["regulariser_cost"] = plain / regularised - 1
        report["cases"] += rows
        with workers.Worker() as worker:  # A shared machine's rate drifts, and its best counts.
            measure.set_shares(report, worker.call(workers.measure_machine, args.precision))
        if args.output:
            write_json(args.output, report)
    if args.peer and "peers" not in report["cases"][0]:
        logger.warning("The PyTorch baseline covers ViT only.")
    print(measure.format_report(report))
    return 0


def _check(args: argparse.Namespace, plan: list[tuple[str, int]]) -> None:
    if not plan:
        raise UserError("There is nothing to time: --train_prompts and --eval_prompts are empty.")
    if args.output and args.output.is_dir():
        raise UserError(f"--output={args.output} is a folder. Name a file, such as speed.json.")
    if args.peer and not all(map(importlib.util.find_spec, ("torch", "timm"))):
        raise UserError('--peer needs PyTorch and timm. In the checkout: pip install ".[peer]"')
    if args.peer and args.method != "pib_routed":
        raise UserError("The PyTorch baseline implements pib_routed only. Leave out --method.")


def _agreement(case: "Case") -> int:
    from pib_jax.speed.agreement import compare

    rows = compare(case)
    for row in rows:
        print(
            f"{row['name']}: loss off by {row['loss_error']:.2%}, "
            f"gradient cosine {row['gradient_cosine']:.5f}: {'ok' if row['passed'] else 'FAILED'}"
        )
    if not all(row["passed"] for row in rows):
        raise RunError("A fast path disagrees. Use train.attention=xla or train.precision=float32.")
    return 0
