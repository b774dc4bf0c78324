"""Runs exportgate and each of its peers in turn on SmolLM2-135M, and prints the ratios."""

import argparse
from pathlib import Path

from benchmarks import decoding, verdict
from exportgate.core import hardware


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["verdict", "decoding"])
    parser.add_argument("--genai", type=Path, metavar="PYTHON", help="one that can run onnxruntime-genai's builder")
    parser.add_argument("--intel", type=Path, metavar="PYTHON", help="one that has optimum-intel")
    parser.add_argument("--loads", type=int, default=3)
    parser.add_argument("--work", type=Path, default=Path("build/peers"))
    options = parser.parse_args()
    work, pythons = options.work.resolve(), (path and path.absolute() for path in (options.genai, options.intel))
    tables = {"verdict": verdict.rows(work), "decoding": decoding.rows(work, *pythons, options.loads)}
    print(hardware.describe_cpu())
    for name in [options.only] if options.only else tables:
        print()
        for row in tables[name]:
            print(row, flush=True)


if __name__ == "__main__":
    main()
