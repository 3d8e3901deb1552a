"""Turn a checkpoint of the PIB authors' PyTorch code into a run.

It needs no PyTorch, and runs nothing that the file's pickle names. The run serves `evaluate`,
`predict`, `export`, `diagnose` and `train.init_from`. Its `config.json` has all that decides the
logits and the resizing, but not the loss weights, and its `result.json` has no scores.

The checkpoint's classes are numbers. Named classes take those numbers in their order, and class
folders in sorted order, as in the authors' code.

Prompts, LoRA, adapters, SSF, gates and the head on the mean token are imported. Their MLP head and
`prompt_reparam` are refused, as is a centre crop from another size than 256/224 of the image. The
tests write checkpoints in their layout; none of their released files has been opened.
"""

import argparse
import shlex
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="their last.pt or best.pt")
    add("--output", type=Path, required=True, metavar="RUN", help="a new folder")
    add("--backbone", metavar="PATH", help="default: timm's weights, from the Hugging Face Hub")
    add("--data", metavar="SOURCE", help="default: the VTAB-1k task that its config names")
    add("--root", metavar="DIR", help="where benchmark data lies (data.root)")


def run(args: argparse.Namespace) -> None:
    from pib_jax.data.benchmarks.tasks import TASKS
    from pib_jax.engine import runtime

    runtime.prepare_process(cpu_only=True)

    from pib_jax.pipeline.authors import import_checkpoint

    given = {"model.backbone": args.backbone, "data.source": args.data, "data.root": args.root}
    result = import_checkpoint(args.checkpoint, args.output, {k: v for k, v in given.items() if v})
    data = "" if args.data or result["data"]["name"] in TASKS else " --data=PATH"
    print(
        f"Imported {result['trainable_parameters']:,} parameters for {len(result['classes'])} "
        f"classes, on {result['backbone']['name']}.\n"
        f"To score it: pib evaluate {shlex.quote(str(args.output))}{data}"
    )
