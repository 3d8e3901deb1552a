"""A run's result, for a person to read."""

from pathlib import Path
from typing import Any


def summarise(result: dict[str, Any], workdir: Path) -> str:
    data, backbone = result["data"], result["backbone"]
    parts = ", ".join(
        f"{part} {size:,}" for part, size in result["parameters_by_partition"].items()
    )
    speed = result["train_images_per_second"]
    rows = {
        "Run": f"{result['method']}, {result['recipe']} recipe, seed {result['seed']}",
        "Data": f"{data['name']} ({'official' if data['official'] else 'unofficial'} split), "
        f"{len(result['classes'])} classes",
        "Backbone": f"{backbone['name']} (licence: {backbone['licence']})",
        "Trained": f"{result['trainable_parameters']:,} parameters ({parts})",
        "Kept": f"epoch {result['selected_epoch']} of {result['epochs']}",
        "Validation": _accuracy(result["val_accuracy"], data["images"].get("val", 0)),
        "Test": _accuracy(result["test_accuracy"], result["test_images"]),
        "Speed": (f"{speed:,.1f} images/s in training, " if speed else "")
        + f"{result['precision']} on {result['devices']} x {result['hardware']['device']}, "
        f"peak memory {result['peak_memory_mb']:,} MB",
        "Saved in": str(workdir),
    }
    return "\n".join(f"{name:<11} {text}" for name, text in rows.items())


def _accuracy(percent: float | None, images: int) -> str:
    return "not scored" if percent is None else f"{percent:.2f}% of {images:,} images"
