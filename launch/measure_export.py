"""Milliseconds per image of exported ONNX models at batch 1, taken in turns.

python launch/measure_export.py DIR...
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime

if __name__ == "__main__":
    options = onnxruntime.SessionOptions()
    # Or the idle threads of one model would take the cores from the next.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    folders = [Path(name) for name in sys.argv[1:]]
    sessions = [onnxruntime.InferenceSession(f / "model.onnx", options) for f in folders]
    inputs = [{"image": np.load(folder / "reference_input.npy")} for folder in folders]
    times: list[list[float]] = [[] for _ in folders]
    for _ in range(60):
        for session, feed, taken in zip(sessions, inputs, times, strict=True):
            began = time.perf_counter()
            session.run(None, feed)
            taken.append(1000 * (time.perf_counter() - began))
    for folder, taken in zip(folders, times, strict=True):
        low, median, high = statistics.quantiles(taken[5:])
        size = (folder / "model.onnx").stat().st_size / 1e6
        print(f"{folder}: {size:.1f} MB, {median:.1f} ms (quartiles {low:.1f} to {high:.1f})")
