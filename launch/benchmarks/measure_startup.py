"""Seconds from the command to its first training step, with an empty cache and then a warm one.

python launch/benchmarks/measure_startup.py --config=demo [--config.KEY=VALUE ...]
"""

import os
import subprocess
import sys
import tempfile
import time


def first_step(arguments: list[str], cache: str) -> float:
    began, command = time.perf_counter(), [sys.executable, "-m", "pib_jax.main", *arguments]
    environment = os.environ | {"PIB_CACHE_DIR": cache}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        lines = []
        for line in process.stderr or ():
            if "Training has started" in line:
                process.kill()
                return time.perf_counter() - began
            lines.append(line)
    raise SystemExit("".join(lines))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for name, rate in (("cold", 0.01), ("warm", 0.003), ("warm", 0.001)):
            flags = [f"--config.train.learning_rate={rate}", f"--workdir={scratch}/{rate}"]
            print(f"{name}: {first_step([*sys.argv[1:], *flags], scratch):.1f} s")
