"""Measure this machine's speed, optionally beside PyTorch, or forecast a GPU's.

It times the real steps on one device, with random weights and pixels, and downloads nothing. Each
implementation has its own process, and they alternate for `--rounds` rounds. The report gives the
median and the range, the compile time and the peak memory.

The PyTorch baseline is timm's ViT with fused attention, in the same precision, both eager and under
`torch.compile`. For the `paper` recipe it has concatenated prompts and the same objective. For
`tuned` it has peft's LoRA and cross-entropy alone, so it does less work.

`--target` compiles the real step for a card that need not be present, and adds up the cost of its
kernels. It needs Linux and the `cuda12` or `cuda13` extra.

`--agreement` takes one training step in bfloat16 and one in float32. It passes if each loss term is
within 2%, and the gradients' cosine is above 0.99 overall and above 0.98 in each block. Real
weights often miss in one block, so after a miss it also shows how far float32 moves when the pixels
change by 1 in 255. On a CPU, `XLA_FLAGS=--xla_allow_excess_precision=false` makes it round as a GPU
would.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pib_jax import outputs
from pib_jax.config.keys import KEYS, check_setting
from pib_jax.config.presets import METHODS
from pib_jax.config.values import Key
from pib_jax.errors import RunError, UserError
from pib_jax.models.published import BACKBONES
from pib_jax.pages.names import shown
from pib_jax.speed.cards import CARDS
from pib_jax.speed.cases import SPEED_FORMAT, STANDARD, Case
from pib_jax.storage import json_text

logger = logging.getLogger(__name__)


_SIDE = Key(0, "", least=1, most=KEYS["data.image_size"].most)  # The baseline takes only squares.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--peer", action="store_true", help="add the PyTorch baseline (needs the `peer` extra)")
    add("--no_compile", action="store_true", help="with --peer, leave out torch.compile")
    add("--output", type=Path, metavar="FILE.json", help="also save the figures")
    add(
        "--recipe",
        choices=STANDARD,
        help="default: both, or paper if you set one of the next five flags",
    )
    add("--backbone", help="a short name (random weights) or a path")
    add("--method", choices=METHODS, help="default: pib_routed")
    add("--image_size", help="the side in pixels (default: the recipe's)")
    add("--train_prompts", help="prompt lengths to time training at, such as 10,50,200")
    add("--eval_prompts", help="the same for evaluation; either may be empty")
    add("--batch_size", help="default: 8 or 16, or 64 with --target")
    add(
        "--precision", default="auto", choices=KEYS["train.precision"].choices, help="default: auto"
    )
    add(
        "--attention", default="auto", choices=KEYS["train.attention"].choices, help="default: auto"
    )
    add("--rounds", default="4", help="how often each implementation is timed (default: 4)")
    add("--agreement", action="store_true", help="instead, check bfloat16 and cuDNN for accuracy")
    add("--data", metavar="SOURCE", help="for --agreement on real weights; default: demo/digits")
    add("--target", choices=CARDS, help="instead, forecast for this card, which need not be here")
    add("--hlo", type=Path, metavar="DIR", help="with --target, save each step's optimised HLO")


def run(args: argparse.Namespace) -> None:
    from pib_jax.engine import runtime

    cases = list(_cases(args))
    rounds = Key(0, "", least=1, most=10_000).check("--rounds", args.rounds)
    _check(args, cases)
    runtime.set_xla_flags()
    if args.agreement:
        return _agreement(dataclasses.replace(cases[0], kind="train"), args.data)
    return _forecast(args, cases) if args.target else _measure(args, cases, rounds)


def _cases(args: argparse.Namespace) -> Iterator[Case]:
    chosen = args.backbone, args.method, args.image_size, args.train_prompts, args.eval_prompts
    usual = [*STANDARD] if set(chosen) == {None} else ["paper"]
    lengths = Key((), "", item=int, least=1, most=KEYS["model.prompt_length"].most)

    def given(flag: str, default: Any) -> Any:
        return default if getattr(args, flag) is None else getattr(args, flag)

    for recipe in [args.recipe] if args.recipe else usual:
        standard = STANDARD[recipe]
        models = standard.models[-1:] if args.backbone else standard.models
        for (backbone, side, batch), kind in itertools.product(models, ("train", "eval")):
            side = _SIDE.check("data.image_size", given("image_size", side))
            batch = check_setting(
                "train.batch_size", given("batch_size", 64 if args.target else batch)
            )
            model = given("method", "pib_routed"), given("backbone", backbone), side, batch
            flag = f"{kind}_prompts"
            for length in lengths.check(f"--{flag}", given(flag, getattr(standard, flag))):
                yield Case(kind, *model, length, args.precision, args.attention, recipe)


def _measure(args: argparse.Namespace, cases: list[Case], rounds: int) -> None:
    from pib_jax.speed import measure, workers

    with workers.Worker() as worker:
        machine = worker.call(workers.measure_machine, args.precision)
    peers = ("eager", "compiled")[: 1 if args.no_compile else 2] if args.peer else ()
    routed = [c for c in cases if (c.kind, c.method, c.recipe) == ("train", "pib_routed", "paper")]
    routed.sort(key=lambda case: case.prompt_length)
    report: dict[str, Any] = {"format_version": SPEED_FORMAT, "machine": machine}
    report |= {"cases": [], "regulariser_cost": None}
    for case in cases:
        logger.info("Timing %s.", case.title)
        group = [dataclasses.replace(case, precision=machine["precision"])]
        if routed and case is routed[len(routed) // 2]:
            group.append(dataclasses.replace(group[0], method="vpt"))
        rows = measure.measure_group(group, machine, peers, rounds)
        if len(rows) > 1:
            regularised, plain = (row["images_per_second"] for row in rows)
            report["regulariser_cost"] = plain / regularised - 1
        report["cases"] += rows
        with workers.Worker() as worker:  # A shared machine's rate drifts, and its best counts.
            measure.set_shares(report, worker.call(workers.measure_machine, args.precision))
        _save(report, args.output)
    if args.peer and "peers" not in report["cases"][0]:
        logger.warning("The PyTorch baseline covers ViT only.")
    print(measure.format_report(report))


def _save(report: dict[str, Any], output: Path | None) -> None:
    if output:
        cases = [case | {"backbone": shown(case["backbone"])} for case in report["cases"]]
        outputs.write(output, json_text(report | {"cases": cases}))


def _check(args: argparse.Namespace, cases: list[Case]) -> None:
    if not cases:
        raise UserError("There is nothing to time: --train_prompts and --eval_prompts are empty.")
    if args.target and (args.peer or args.agreement):
        raise UserError("--target runs nothing, so it goes with neither --peer nor --agreement.")
    if args.hlo and not args.target:
        raise UserError("--hlo saves what --target compiles. Add --target=h100.")
    if args.data and not args.agreement:
        raise UserError("--data is for --agreement. Speed does not depend on the pixels.")
    if args.hlo:
        outputs.check(args.hlo, "train-*.txt", "eval-*.txt")
    if args.output:
        outputs.check_file(args.output)
    needed = ["torch", "timm", *["peft"] * any(case.recipe == "tuned" for case in cases)]
    if args.peer and (absent := [name for name in needed if not importlib.util.find_spec(name)]):
        raise UserError(f'--peer needs {absent[0]}. In the checkout: pip install ".[peer]"')
    if args.peer and cases[0].method != "pib_routed":
        raise UserError("The PyTorch baseline implements pib_routed only. Leave out --method.")


def _forecast(args: argparse.Namespace, cases: list[Case]) -> None:
    from pib_jax.speed import forecast, target

    card = CARDS[args.target]
    report: dict[str, Any] = {"format_version": SPEED_FORMAT, "forecast": True, "cases": []}
    report |= {"target": card.name, "jax": importlib.metadata.version("jax")}
    target.require_compiler()
    for case in cases:
        logger.info("Compiling %s.", case.title)
        report["cases"].append(forecast.forecast(case, card, args.hlo))
        _save(report, args.output)
    print(forecast.format_forecast(report, card))


def _agreement(case: Case, source: str | None) -> None:
    from pib_jax.data.catalog import open_dataset
    from pib_jax.models.weights.locate import locate
    from pib_jax.speed.agreement import compare

    images = open_dataset(source or "demo/digits").splits["train"]
    if case.backbone in BACKBONES and source:
        case = dataclasses.replace(case, backbone=str(locate(case.backbone)))
    elif case.backbone in BACKBONES:
        print(f"These are random weights. With --data, {case.backbone} means the real ones.")
    rows = list(compare(case, images))
    for row in rows:
        print(
            f"{row.name}: losses within {row.loss_error:.2%} ({row.worst_term}), gradient cosine "
            f"{row.cosine:.4f} and at least {row.least_block_cosine:.4f} in a block: "
            f"{'ok' if row.passed else 'FAILED'}"
        )
    if not all(row.passed for row in rows):
        raise RunError(
            "A fast path disagrees. If the control is as far off, these images are too sensitive "
            "to tell. Otherwise use train.attention=xla or train.precision=float32."
        )
