"""What every contestant's process shares: its job, its clock and its memory gauge."""

import contextlib
import json
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    contestant: str
    rows: list[str]  # all on one model
    quick: bool
    full: bool
    random_weights: bool
    output: str

    @classmethod
    def from_argv(cls) -> "Job":
        return cls(**json.loads(sys.argv[1]))

    def run(self, measure: Callable[[str], Row]) -> None:
        """Measure each row. The file is written after each, so a crash keeps the earlier ones."""
        results = {}
        for name in self.rows:
            reset_peak_memory()
            results[name] = measure(name)
            results[name].setdefault("peak_bytes", peak_memory())
            Path(self.output).write_text(json.dumps(results))


def timed(work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def median_time(work: Callable[[], T], *, quick: bool) -> tuple[float, T]:
    """The median over as many runs as fit in ten seconds: at least three, and at most five."""
    times: list[float] = []
    while True:
        seconds, result = timed(work)
        times.append(seconds)
        if quick or len(times) == 5 or (len(times) >= 3 and sum(times) + seconds > 10):
            return statistics.median(times), result


def reset_peak_memory() -> None:
    """Linux only. Elsewhere a row's peak includes loading and the rows before it."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_memory() -> int:
    """The most that this process has held in the host's memory, weights and libraries included."""
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return 1024 * int(found[1])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
