"""Time jaxinterp beside its peers, each in a process of its own, and one at a time.

Exits with 1 if a contestant fails, or if the GPT-2 head sweep disagrees with TransformerLens.
Speed never fails a run.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from report import EARLIER, OURS, Results, add_differences, markdown
from worker import ANSWER, Job, Row
from workloads import CHAT, CONFIGS, GPT2, PYTHIA, WORKLOADS

PEERS = {
    "transformer-lens": "transformer_lens",
    "pytorch": "torch",
    "nnsight": "nnsight",
    "transformers": "transformers",
}
# Rows with the same key share a process, and so load their model once.
ROWS = {
    **{name: work.model for name, work in WORKLOADS.items()},
    **{"storing": PYTHIA, "attribution": GPT2, "features": GPT2, "generation": GPT2},
    **{"noise": "other dtypes", "replies": CHAT},
    **{"probes": "no model", "classify": "no model", "cold-start": "alone"},
    **{"growth": "a small model", "length": "long prompts"},
}
# What --against runs. Not every version loads hybrids and mixtures.
COMPARED = [name for name, work in WORKLOADS.items() if work.model not in CONFIGS]
COMPARED += ["attribution", "probes", "classify"]
ROUNDS = 5
HEAD_TOLERANCE = 2e-3
KEEP_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1),
    "MALLOC_ARENA_MAX": "1",
}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", default=",".join(ROWS), help=f"rows, out of {', '.join(ROWS)}")
    add("--peers", help=f"out of {', '.join(PEERS)}, or none (default: those installed)")
    add("--peer-python", default=sys.executable, help="the Python that has the peers")
    add("--against", type=Path, help="a checkout of another version, to time its sweeps too")
    add("--full", action="store_true", help="time the peers on all cells, not on a sample")
    add("--quick", action="store_true", help="a few cells, to check that everything runs")
    add("--keep-memory", action="store_true", help="glibc keeps freed memory, for all contestants")
    add("--random-weights", action="store_true", help="the real shapes, without the hub")
    add("--out", type=Path, default=Path("runs/bench"), help="folder for bench.md and bench.json")
    args = parser.parse_args()
    args.only = args.only.split(",")
    if args.random_weights:  # which come with no tokenizer to read replies by
        args.only = [name for name in args.only if name != "replies"]
    if args.peers is None:
        args.peers = [peer for peer in PEERS if _installed(args.peer_python, PEERS[peer])]
        for peer in sorted(PEERS.keys() - set(args.peers)):
            print(f"Left out: {peer} is not installed (the `peers` extra).", file=sys.stderr)
    else:
        args.peers = [] if args.peers == "none" else args.peers.split(",")
    for chosen, known in ((args.only, ROWS), (args.peers, PEERS)):
        if unknown := [name for name in chosen if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return args


def _installed(python: str, module: str) -> bool:
    found = f"all(map(importlib.util.find_spec, ('torch', {module!r})))"
    code = f"import importlib.util, sys; sys.exit(not {found})"
    return subprocess.run([python, "-c", code], check=False).returncode == 0


class Contestant:
    """A process that measures a row when asked. Compiled code is kept on disk only in `cache`."""

    def __init__(self, args: argparse.Namespace, name: str, cache: str | None = None) -> None:
        env = os.environ | (KEEP_MEMORY if args.keep_memory else {})
        env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the peers need room on a GPU too
        env["JAX_ENABLE_COMPILATION_CACHE"] = str(cache is not None)
        if cache is not None:
            env["JAX_COMPILATION_CACHE_DIR"] = cache
            env["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        if args.random_weights:
            env["HF_HUB_OFFLINE"] = "1"
        python, script = args.peer_python, Path(__file__).with_name("peers.py")
        if name == OURS:
            python, script = sys.executable, script.with_name("ours.py")
        elif name == EARLIER:
            python, script = sys.executable, args.against / "eval/bench/ours.py"
            env["PYTHONPATH"] = str(args.against.resolve())
        job = dataclasses.asdict(Job(name, args.quick, args.full, args.random_weights))
        command = [python, str(script), json.dumps(job)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self.process = subprocess.Popen(command, env=env, text=True, errors="replace", **pipes)

    def ask(self, name: str) -> Row | None:
        """None if the process has failed."""
        if self.process.poll() is not None:
            return None
        print(name, file=self.process.stdin, flush=True)
        log = ""
        for line in self.process.stdout:
            if line.startswith(ANSWER):
                return json.loads(line.removeprefix(ANSWER))
            log += line
        print(f"{log[-3000:]}\nExit status {self.process.wait()}", file=sys.stderr)
        return None

    def close(self) -> None:
        self.process.communicate()


def contest(args: argparse.Namespace, names: list[str]) -> Iterator[tuple[str, str, Row | None]]:
    """Each contestant's result in each row. They take turns, since a machine's speed drifts."""
    running: dict[str, Contestant] = {}
    for name in names:
        peers = _rivals(args, name)
        turns: dict[str, list[Row | None]] = {who: [] for who in (OURS, *peers)}
        print(f"{name}: {', '.join(turns)}", file=sys.stderr, flush=True)
        for _ in range(ROUNDS if name in (*WORKLOADS, "generation") and not args.quick else 1):
            for who, rows in turns.items():
                if who not in running:
                    running[who] = Contestant(args, who)
                rows.append(running[who].ask(name))
        for who, rows in turns.items():
            yield who, name, _median(rows) if all(rows) else None
    for contestant in running.values():
        contestant.close()


def _rivals(args: argparse.Namespace, name: str) -> list[str]:
    earlier = [EARLIER] if args.against is not None and name in COMPARED else []
    if name in ("generation", "replies"):
        return [peer for peer in args.peers if peer == "transformers"]
    samples = WORKLOADS[name].samples if name in WORKLOADS else ()
    return earlier + [peer for peer in args.peers if peer in samples]


def _median(rows: list[Row]) -> Row:
    varying = {"seconds", "matmul_rate", "peak_bytes"} & rows[0].keys()
    medians = {key: statistics.median(row[key] for row in rows) for key in varying}
    return rows[0] | medians | {"rounds": [row.get("seconds") for row in rows]}


def cold_start(args: argparse.Namespace) -> Row | None:
    row = {}
    with tempfile.TemporaryDirectory() as cache:
        for key in ("seconds", "cached_seconds"):
            start = time.perf_counter()
            with contextlib.closing(Contestant(args, OURS, cache)) as ours:
                if ours.ask("cold-start") is None:
                    return None
                row[key] = time.perf_counter() - start
    return row


def main() -> int:
    args = parse()
    results: Results = {contestant: {} for contestant in (OURS, EARLIER, *args.peers)}
    faults = []
    for key in dict.fromkeys(ROWS.values()):
        names = [name for name in ROWS if ROWS[name] == key and name in args.only]
        alone = names == ["cold-start"]
        for who, name, row in [(OURS, *names, cold_start(args))] if alone else contest(args, names):
            if row is None:
                faults.append(f"{who} did not finish {name}.")
            else:
                results[who][name] = row
    if not args.random_weights:  # each contestant draws its own
        add_differences(results, args.quick)
    difference = results.get("transformer-lens", {}).get("heads", {}).get("difference", 0)
    if not difference <= HEAD_TOLERANCE:
        faults.append(f"The head sweep differs from TransformerLens's by {difference:.1e}.")

    every = [row for rows in results.values() for row in rows.values()]
    used = dict.fromkeys(f"{row['version']} on {row['device']}" for row in every if "device" in row)
    flags = {
        name: getattr(args, name) for name in ("full", "quick", "keep_memory", "random_weights")
    }
    chosen = [f"--{name.replace('_', '-')}" for name, on in flags.items() if on]
    settings = "; ".join([f"{os.cpu_count()} CPUs", *used, *chosen])
    text = "\n\n".join([markdown(results, args.quick), settings, *faults]) + "\n"
    print(text)
    for row in every:
        row.pop("values", None)
        row.pop("tokens", None)
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "bench.md").write_text(text)
    (args.out / "bench.json").write_text(json.dumps({"settings": flags, "results": results}))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
