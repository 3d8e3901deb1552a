"""Milliseconds per image of exported ONNX models at batch 1, taken in turns.

python launch/benchmarks/measure_export.py DIR...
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
    files = [file for name in sys.argv[1:] for file in sorted(Path(name).glob("*.onnx"))]
    sessions = [onnxruntime.InferenceSession(file, options) for file in files]
    inputs = [{"image": np.load(file.with_name("reference_input.npy"))} for file in files]
    times: list[list[float]] = [[] for _ in files]
    for _ in range(200):
        for session, feed, taken in zip(sessions, inputs, times, strict=True):
            began = time.perf_counter()
            session.run(None, feed)
            taken.append(1000 * (time.perf_counter() - began))
    for file, taken in zip(files, times, strict=True):
        low, median, high = statistics.quantiles(taken[5:])
        size = file.stat().st_size / 1e6
        print(f"{file}: {size:.1f} MB, {median:.1f} ms (quartiles {low:.1f} to {high:.1f})")
