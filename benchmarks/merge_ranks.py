"""Time and memory to merge simulated ranks: python -m benchmarks.merge_ranks

Every rank has a full summary of 200 windows, and one has a slow loader. Each size is merged in a fresh process.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

from tests.unit import documents
from xla_callbacks.measure.windows import MAX_WINDOWS
from xla_callbacks.merge.run import load_run
from xla_callbacks.schema.names import Kind

WINDOW_STEPS = 50
SLOW_RANK = 1


def simulate(folder: Path, ranks: int, status: str) -> None:
    steps = MAX_WINDOWS * WINDOW_STEPS
    waiting = documents.HEALTHY | {"device_wait": 0.18}
    loading = documents.HEALTHY | {"input": 0.102}
    healthy, slow = (
        documents.summary(documents.windows(steps, length=WINDOW_STEPS, copies=ranks, parts=parts), world_size=ranks)
        for parts in (waiting, loading)
    )
    for rank in range(ranks):
        own = {"rank": rank, "status": status, "findings": [documents.finding(rank=rank)]}
        documents.write_rank(folder, (slow if rank == SLOW_RANK else healthy) | own)


def merge(folder: str, ranks: int) -> tuple[float, float]:
    """Seconds, and the process's peak in MB."""
    began = time.perf_counter()
    run = load_run([folder])
    seconds = time.perf_counter() - began
    named = [finding.rank for finding in run.findings if finding.kind is Kind.STRAGGLER]
    if len(run.ranks) != ranks or named != [SLOW_RANK]:
        raise RuntimeError(f"merged {len(run.ranks)} of {ranks} ranks and named {named}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 256, 1024])
    parser.add_argument("--killed", action="store_true", help="as after SIGKILL, so that the records are read too")
    args = parser.parse_args()
    print(f"{'ranks':>6} {'seconds':>8} {'ms/rank':>8} {'peak MB':>8}")
    for ranks in args.ranks:
        with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool(1) as fresh:
            simulate(Path(folder), ranks, "running" if args.killed else "finished")
            seconds, peak = fresh.apply(merge, (folder, ranks))
        print(f"{ranks:>6} {seconds:>8.2f} {1e3 * seconds / ranks:>8.2f} {peak:>8.0f}")


if __name__ == "__main__":
    main()
