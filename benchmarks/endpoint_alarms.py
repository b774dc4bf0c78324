"""Checks a sound server many times over, and counts the runs that do not pass. Start the server yourself.

python -m benchmarks.endpoint_alarms --runs 20 --reference=smol.zip --endpoint=http://127.0.0.1:8080/v1
"""

import argparse
from pathlib import Path

from tests import gate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    options, of_exportgate = parser.parse_known_args()

    alarms = 0
    for number in range(1, options.runs + 1):
        outcome = gate.run(Path.cwd(), *of_exportgate, command=("exportgate", "run"))
        (cell,) = outcome.cells.values()
        undecided = [check for check in cell["checks"] if check["outcome"] in ("failed", "error", "inconclusive")]
        alarms += bool(undecided)
        nearest = max(check["worst"]["load"] for check in cell["checks"] if "worst" in check)
        print(f"Run {number}: {cell['verdict']}, {cell['endpoint']['requests']} requests, {nearest:.0%} of a limit")
        print(*(f"  {gate.name_of(check)}: {check['message']}\n" for check in undecided), sep="", end="", flush=True)
    print(f"False alarms: {alarms} in {options.runs} runs.")
    return int(alarms > 0)


if __name__ == "__main__":
    raise SystemExit(main())
