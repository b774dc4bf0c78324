"""Times the weight audit by itself.

OMP_NUM_THREADS=1 python -m benchmarks.weight_audit CHECKPOINT_FOLDER GRAPH...
"""

import argparse
import time
import tracemalloc
from pathlib import Path

from exportgate.audit.weights.weight_audit import audit_weights
from exportgate.sources.checkpoint import Checkpoint

# The first round also pays for imports, and for reading the files from the disk.
ROUNDS = 4


def main() -> None:
    """Print the least CPU time of a few audits, the peak of the heap in one more, and what was found."""
    parser = argparse.ArgumentParser(description="Time the weight audit by itself.")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("graphs", type=Path, nargs="+")
    arguments = parser.parse_args()
    checkpoint = Checkpoint(arguments.checkpoint, digest="")

    seconds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        audit_weights(checkpoint, arguments.graphs)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    audit = audit_weights(checkpoint, arguments.graphs)
    _, peak_bytes = tracemalloc.get_traced_memory()
    print(f"{min(seconds):.2f} CPU seconds, {peak_bytes / 1e6:.0f} MB of heap")
    print(f"{audit.share:.2%} of the values and {audit.rows:,} rows compared, {len(audit.faults)} faults")


if __name__ == "__main__":
    main()
