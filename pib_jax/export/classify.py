"""Labels images with the model in this folder. It needs onnxruntime, NumPy and Pillow.

python classify.py IMAGE... [--batch_size=8]    A CSV row per image, with every probability.
python classify.py --check                      Compares this machine with the reference.
"""

import argparse
import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image

from pib_jax.data.decoder import allow_large_images, decode_bytes, read_bytes
from pib_jax.inputs import InputSpec
from pib_jax.pages.cells import csv_line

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
        self.int8 = int8 or not Path(folder, "model.onnx").exists()
        file = "model.int8.onnx" if self.int8 else "model.onnx"
        self.session = onnxruntime.InferenceSession(Path(folder, file))
        self.outputs = [output.name for output in self.session.get_outputs()]

    def prepare(self, image: Image.Image) -> np.ndarray:
        """uint8 [size, size, 3]. Another resize filter gives other predictions."""
        input, crops = InputSpec(self.card["image_size"]), self.card["preprocessing"]["crop"]
        return input.crop(image) if crops else input.stretch(image)

    def __call__(self, pixels: Sequence[np.ndarray]) -> np.ndarray:
        """Probabilities [images, classes] of prepared images."""
        return self.run(pixels)["probabilities"]

    def run(self, pixels: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """Every output: `probabilities`, `embedding`, `label`, and any `foreign` and `distance`."""
        # In int8, the images of a batch share their rounding, so each goes alone.
        batches = np.stack(pixels)[:, None] if self.int8 else [np.stack(pixels)]
        results = zip(*(self.session.run(None, {"image": one}) for one in batches), strict=True)
        return dict(zip(self.outputs, map(np.concatenate, results), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("images", nargs="*")
    parser.add_argument("--batch_size", type=int, default=8)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--int8", action="store_true", help="use model.int8.onnx")
    args = parser.parse_args()
    if args.int8 and not (FOLDER / "model.int8.onnx").exists():
        parser.error("there is no model.int8.onnx; export with --formats=onnx,onnx_int8")
    if args.batch_size < 1 or not (args.images or args.check):
        parser.error("give images, or --check; the batch size is at least 1")
    allow_large_images()
    model, status = Classifier(int8=args.int8), 0
    if args.check:
        got = model([model.prepare(read(FOLDER / "reference.png"))])
        error = np.abs(got - np.load(FOLDER / "reference_output.npy")).max()
        print(f"The probabilities are within {error:.1e} of the reference.")
        return int(not error <= (0.25 if model.int8 else 1e-3))
    chances = (f"p({name})" for name in model.classes)
    marks = [name for name in ("foreign",) if name in model.outputs]
    sys.stdout.write(csv_line(["path", "label", "confidence", *chances, *marks]))
    if not marks:
        print("This model does not mark foreign images.", file=sys.stderr)
    for start in range(0, len(args.images), args.batch_size):
        batch = []
        for path in args.images[start : start + args.batch_size]:
            try:
                batch.append((path, model.prepare(read(path))))
            except OSError as problem:
                print(f"Cannot read {path}: {problem}", file=sys.stderr)
                status = 2
        found = model.run([pixels for _, pixels in batch]) if batch else {}
        for number, (path, _) in enumerate(batch):
            row, label = found["probabilities"][number], found["label"][number]
            values = (f"{value:.6f}" for value in (row[label], *row))
            marked = (str(found[name][number]).lower() for name in marks)
            sys.stdout.write(csv_line([path, model.classes[label], *values, *marked]))
    return status


if __name__ == "__main__":
    sys.exit(main())
