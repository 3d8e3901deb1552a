"""Labels images with the model in this folder. It needs onnxruntime, NumPy and Pillow.

python classify.py IMAGE_OR_FOLDER...    A CSV row per image, with every probability.
python classify.py ... --group=PATTERN   A row per group, as with '(part[0-9]+)_'.
python classify.py --check               Compares this machine with the reference.
"""

import argparse
import collections
import functools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

from pib_jax.data.decoder import allow_large_images, decode_bytes, read_bytes
from pib_jax.evaluation.verdicts import groups_of_files, rows_by_group
from pib_jax.inputs import InputSpec
from pib_jax.pages.cells import csv_line, rounded
from pib_jax.targets.answers import ANSWERS, NO_GROUP_POINT

FOLDER = Path(__file__).resolve().parent


def read(path: str | Path, folder: str | Path = FOLDER) -> Image.Image:
    """An image as the model in `folder` wants it: upright, 8-bit RGB, on white."""
    return decode_bytes(read_bytes(path), _pixel_range(Path(folder, "model.json")))


@functools.cache
def _pixel_range(card: Path) -> Sequence[float]:
    """This script may have been copied away from its model."""
    about = json.loads(card.read_bytes())["preprocessing"] if card.exists() else {}
    return about.get("pixel_range") or ()


class Classifier:
    def __init__(self, folder: str | Path = FOLDER, int8: bool = False) -> None:
        """It takes the int8 file if asked to, or if there is no other."""
        self.card = json.loads(Path(folder, "model.json").read_bytes())
        self.classes = self.card["classes"]
        about = (self.card[key] for key in ("classes", "target_state", "thresholds"))
        self.answers = ANSWERS[self.card["target"]](*about)
        self.int8 = int8 or not Path(folder, "model.onnx").exists()
        file = "model.int8.onnx" if self.int8 else "model.onnx"
        self.session = onnxruntime.InferenceSession(Path(folder, file))
        self.outputs = [output.name for output in self.session.get_outputs()]

    def prepare(self, image: Image.Image) -> np.ndarray:
        """uint8 [height, width, 3]. Another resize filter gives other predictions."""
        input, crops = InputSpec(self.card["image_size"]), self.card["preprocessing"]["crop"]
        return input.crop(image) if crops else input.stretch(image)

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Of prepared images: the probabilities, or each number with its interval's ends."""
        return self.run(pixels)[self.outputs[0]]

    def run(self, pixels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Every output, by the names in model.json."""
        # In int8, the images of a batch share their rounding, so each goes alone.
        batches = np.stack(pixels)[:, None] if self.int8 else [np.stack(pixels)]
        results = zip(*(self.session.run(None, {"image": one}) for one in batches), strict=True)
        return dict(zip(self.outputs, map(np.concatenate, results), strict=True))


def find(given: Sequence[str]) -> Iterator[str]:
    """Each file, and the files under each folder that are named like images and not hidden."""
    suffixes = {*Image.registered_extensions(), ".heic", ".heif"} - {".pdf", ".h5", ".hdf"}
    for name in given:
        if not Path(name).is_dir():
            yield name
        for top, folders, files in os.walk(name, followlinks=True):
            folders[:] = sorted(one for one in folders if not one.startswith((".", "__MACOSX")))
            paths = (Path(top, one) for one in sorted(files) if not one.startswith("."))
            yield from (str(path) for path in paths if path.suffix.lower() in suffixes)


def answers(model: Classifier, paths: Sequence[str], batch_size: int) -> Iterator[tuple[Any, ...]]:
    """For each readable image: its number, values, answer and any mark."""
    for start in range(0, len(paths), batch_size):
        batch = {}
        for number, path in enumerate(paths[start : start + batch_size], start):
            try:
                batch[number] = model.prepare(read(path))
            except OSError as problem:
                print(f"Cannot read {path}: {problem}", file=sys.stderr)
        if batch:
            found = model.run([*batch.values()])
            marks = found.get("foreign", [None] * len(batch))
            yield from zip(
                batch, *(found[name] for name in model.answers.outputs), marks, strict=True
            )


def by_group(model: Classifier, found: Iterator[Any], groups: Sequence[str]) -> Iterator[Any]:
    """The same for each group whose images are all readable, with its name first."""
    known, thresholds = {number: rest for number, *rest in found}, model.card["thresholds"]
    if thresholds["operating_point"] and "group_point" not in thresholds:
        print(NO_GROUP_POINT, file=sys.stderr)
    for name, numbers in rows_by_group(groups).items():
        if known.keys() >= {*numbers}:
            chances, labels, marks = map(np.array, zip(*(known[n] for n in numbers), strict=True))
            one = model.answers.verdict(chances, labels, marks)
            yield name, one.probabilities, one.label, one.foreign


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", nargs="*")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--group", metavar="PATTERN")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--int8", action="store_true", help="use model.int8.onnx")
    args = parser.parse_args()
    if args.int8 and not (FOLDER / "model.int8.onnx").exists():
        parser.error("there is no model.int8.onnx; export with --formats=onnx,onnx_int8")
    if args.batch_size < 1 or not (args.images or args.check):
        parser.error("give images, or --check; the batch size is at least 1")
    allow_large_images()
    model = Classifier(int8=args.int8)
    if args.check:
        got = model([model.prepare(read(FOLDER / "reference.png"))])
        got, expected = np.nan_to_num([got, np.load(FOLDER / "reference_output.npy")])
        error = np.abs(got - expected).max() / max(np.abs(expected).max(), 1)
        print(f"The predictions are within {error:.1e} of the reference.")
        return int(not error <= (0.25 if model.int8 else 1e-3))
    if not (paths := [*find(args.images)]):
        parser.error("there are no images in those folders")
    found, sizes = answers(model, paths, args.batch_size), collections.Counter[str]()
    if args.group:
        try:
            groups = groups_of_files(args.group, [*map(Path, args.images)], [*map(Path, paths)])
        except ValueError as problem:
            parser.error(str(problem))
        found, sizes = by_group(model, found, groups), collections.Counter(groups)
    marks, written = "foreign" in model.outputs, 0
    first = ["group", "label", "confidence", "images"] if sizes else ["path", "label", "confidence"]
    rule = model.answers
    listed = [f"p({name})" for name in rule.names if rule.has_probabilities]
    sys.stdout.write(csv_line([*first, *rule.columns(1), *listed, *["foreign"] * marks]))
    if not marks:
        print("This model does not mark foreign images.", file=sys.stderr)
    for key, values, answer, mark in found:
        row = [key if sizes else paths[key], rule.text(answer), rule.confidence(values, answer)]
        row += [sizes[key]] * bool(sizes) + [*rule.more(values, answer, 1).values()]
        row += [*rule.probabilities(values).values(), *[str(mark).lower()] * marks]
        sys.stdout.write(csv_line(map(rounded, row)))
        written += 1
    return 0 if written == len(sizes or paths) else 2


if __name__ == "__main__":
    sys.exit(main())
