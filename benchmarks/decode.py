"""Times one decoded token, with 128 cached, for each of a model's artifacts. Run the matrix first to make them."""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

from exportgate import Loading, builtin_target
from exportgate.workers import telemetry  # noqa: F401

_CACHED, _TIMED = 128, 40


def milliseconds(folder: Path, target: str) -> float:
    runtime, loading = builtin_target(target).runtime, Loading("text-generation")
    (file,) = folder.glob(f"*{runtime.suffix}")
    inputs, session = runtime.inspect(file, loading).inputs, runtime.load(file, loading)
    pasts = {name: port for name, port in inputs.items() if name.startswith("past_key_values.")}
    cache = {name: np.zeros((1, port.shape[1], 0, port.shape[3]), port.dtype) for name, port in pasts.items()}
    times, total = [], 0
    for length in [_CACHED, *[1] * _TIMED]:
        positions = np.arange(total, total := total + length)[None]
        feeds = {
            "input_ids": positions + 100,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": positions,
        }
        feeds |= {"beam_idx": np.zeros(1, np.int32)} if "beam_idx" in inputs else cache
        started = time.perf_counter()
        outputs = session.run(feeds)
        times.append(time.perf_counter() - started)
        cache = {name: outputs[name.replace("past_key_values.", "present.")] for name in pasts}
    return 1000 * statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's folder in the store, such as artifacts/smollm2")
    parser.add_argument("targets", nargs="+", help="targets that have a cache")
    options = parser.parse_args()
    for target in options.targets:
        print(f"{target:20} {milliseconds(options.model / target, target):6.1f} ms", flush=True)


if __name__ == "__main__":
    main()
