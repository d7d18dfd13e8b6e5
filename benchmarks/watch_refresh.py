"""Time for `watch` to read and draw simulated ranks, beside `report`'s merge: python -m benchmarks.watch_refresh

Every rank has a heartbeat and a full summary of 200 windows, and one has a slow loader. Before each later refresh,
every rank writes its heartbeat and its summary again, and a minute passes, so that as much is read as ever is.
"""

import argparse
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.merge_ranks import SLOW_RANK, simulate

from tests.unit.watch.folders import beat
from xla_callbacks.cli.watch import Watcher
from xla_callbacks.merge.run import load_run
from xla_callbacks.report.screen import Screen

TARGET_RANKS, TARGET_SECONDS = 256, 1.0
REPEATS = 5


def seconds_of(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def write_again(folder: Path, ranks: int, now: float) -> None:
    for rank in range(ranks):
        beat(folder, now, rank=rank)
    for summary in folder.rglob("summary.json"):
        summary.touch()


def refresh(watcher: Watcher) -> None:
    watcher.refresh()
    shown = " ".join(" ".join(row.plain for row in watcher.lines(Screen(100), 40)).split())
    if "Status running updated" not in shown or f"Slowest rank {SLOW_RANK} " not in shown:
        raise RuntimeError(f"the screen is wrong: {shown}")


def measure(folder: Path, ranks: int) -> list[float]:
    """The medians of a merge, a first screen and a later refresh, taken in turn."""
    rounds, now = [], time.time()
    for _ in range(REPEATS):
        write_again(folder, ranks, now)
        watcher = Watcher(str(folder), lambda: now)  # noqa: B023
        merge, first = seconds_of(lambda: load_run([folder])), seconds_of(lambda: refresh(watcher))  # noqa: B023
        now += 60
        write_again(folder, ranks, now)
        rounds.append((merge, first, seconds_of(lambda: refresh(watcher))))  # noqa: B023
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, TARGET_RANKS])
    print(f"{'ranks':>6} {'merge s':>8} {'first s':>8} {'later s':>8} {'later/merge':>12}")
    for ranks in parser.parse_args().ranks:
        with tempfile.TemporaryDirectory() as folder:
            simulate(Path(folder), ranks, "running")
            merge, first, later = measure(Path(folder), ranks)
        print(f"{ranks:>6} {merge:>8.2f} {first:>8.2f} {later:>8.2f} {later / merge:>12.2f}")
        if ranks <= TARGET_RANKS and later > TARGET_SECONDS:
            sys.exit(f"A refresh of {ranks} ranks took more than {TARGET_SECONDS:.0f} s.")


if __name__ == "__main__":
    main()
