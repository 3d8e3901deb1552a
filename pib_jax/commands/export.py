"""Write a finished run as ONNX and StableHLO, to serve without pib_jax.

Each file is compared with the run's float32 model on three images. If a probability is off by more
than 0.001, or its logarithm by more than 0.02, the export fails and leaves the folder as it was.
Backbones over 2 GB are refused. A run without a digest of its weights, or whose extension file was
edited, must reach its validation score again.

`onnx_int8` uses onnxruntime's dynamic quantiser. Both ONNX files then label up to 1,000 held-out
images, and the export is refused if more than `--int8_tolerance` percent of the answers change, and
more than two. That covers labels, `foreign` marks and the images that an operating point must
catch. A number counts as changed if it moves halfway to the end of its interval. A run with no
held-out images is checked on training images, unless you give `--data`.
"""

import argparse
from pathlib import Path

from pib_jax.commands import options
from pib_jax.export.request import FILES, INT8_TOLERANCE, PAGES, check_request


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN", help="a run's work directory")
    add("--output", type=Path, required=True, metavar="DIR", help="the export's folder")
    add(
        "--formats",
        default="onnx,stablehlo",
        help="any of onnx, onnx_int8 and stablehlo (default: %(default)s)",
    )
    add("--data", metavar="PATH", help="labelled images to check int8 on; default: the run's own")
    add(
        "--int8_tolerance",
        default=INT8_TOLERANCE,
        metavar="PERCENT",
        help="how many answers int8 may change (default: %(default)g)",
    )
    add("--backbone", metavar="PATH", help="the run's backbone, if it has moved")


def run(args: argparse.Namespace) -> None:
    from pib_jax.store.run_folder import RunFolder

    formats = args.formats.lower().replace(",", " ").split()
    RunFolder(args.run).require_finished()
    check_request(args.output, formats, args.data)

    from pib_jax.export.bundle import export
    from pib_jax.export.model_card import describe_int8

    # The weights are constants of the exported program, so the cache would store them too.
    trained = options.open_run(args.run, args, cache=False)
    card = export(trained, args.output, formats, args.data, args.int8_tolerance)
    for path in (args.output / name for name in FILES + PAGES):
        if path.exists():
            print(f"{path.stat().st_size / 1e6:9.2f} MB  {path}")
    if errors := " and ".join(f"{error:.1e} ({kind})" for kind, error in card["parity"].items()):
        print(f"Predictions are within {errors} of the run's float32 ones.")
    if "int8" in card:
        print(describe_int8(card))
    if card["thresholds"]["operating_point"]:
        print("The output `label` decides: it applies the operating point.")
    print("The files hold {name}, whose licence is {licence}.".format(**card["backbone"]))
