"""Time jaxinterp beside its peers, each in a process of its own, one after another.

Exits with 1 if a contestant fails, or if the GPT-2 head sweep disagrees with TransformerLens.
Speed never fails a run.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from report import OURS, Results, add_differences, markdown
from worker import Job, Row, timed
from workloads import GPT2, PYTHIA, WORKLOADS

PEERS = {"transformer-lens": "transformer_lens", "pytorch": "torch", "nnsight": "nnsight"}
# Rows with the same key share a process, and so load their model once.
ROWS = {
    **{name: work.model for name, work in WORKLOADS.items()},
    **{"scaling": PYTHIA, "storing": PYTHIA, "attribution": GPT2},
    **{"noise": "other dtypes"},
    **{"probes": "no model", "classify": "no model", "cold-start": "alone"},
}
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
    add("--full", action="store_true", help="time the peers on all cells, not on a sample")
    add("--quick", action="store_true", help="a few cells, to check that everything runs")
    add("--keep-memory", action="store_true", help="glibc keeps freed memory, for all contestants")
    add("--random-weights", action="store_true", help="the real shapes, without the hub")
    add("--out", type=Path, default=Path("runs/bench"), help="folder for bench.md and bench.json")
    args = parser.parse_args()
    args.only = args.only.split(",")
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
    code = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    return subprocess.run([python, "-c", code], check=False).returncode == 0


def launch(
    args: argparse.Namespace, contestant: str, rows: list[str], cache: str | None = None
) -> dict[str, Row]:
    """The rows that one process finished. Compiled code is kept on disk only in `cache`."""
    print(f"{contestant}: {', '.join(rows)}", end="", file=sys.stderr, flush=True)
    env = os.environ | (KEEP_MEMORY if args.keep_memory else {})
    env["JAX_ENABLE_COMPILATION_CACHE"] = str(cache is not None)
    if cache is not None:
        env |= {
            "JAX_COMPILATION_CACHE_DIR": cache,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
    if args.random_weights:
        env["HF_HUB_OFFLINE"] = "1"
    python, script = (
        (sys.executable, "ours.py") if contestant == OURS else (args.peer_python, "peers.py")
    )
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "rows.json")
        job = Job(contestant, rows, args.quick, args.full, args.random_weights, str(output))
        command = [
            python,
            str(Path(__file__).with_name(script)),
            json.dumps(dataclasses.asdict(job)),
        ]
        seconds, done = timed(
            lambda: subprocess.run(command, env=env, capture_output=True, text=True)
        )
        print(f" ({seconds:.0f} s)", file=sys.stderr)
        if done.returncode:
            print(f"{done.stderr[-3000:]}\nExit status {done.returncode}", file=sys.stderr)
        return json.loads(output.read_text()) if output.exists() else {}


def cold_start(args: argparse.Namespace) -> dict[str, Row]:
    with tempfile.TemporaryDirectory() as cache:
        (cold, first), (cached, second) = (
            timed(lambda: launch(args, OURS, ["cold-start"], cache)) for _ in range(2)
        )
    return {"cold-start": {"seconds": cold, "cached_seconds": cached}} if first and second else {}


def main() -> int:
    args = parse()
    results: Results = {contestant: {} for contestant in (OURS, *args.peers)}
    faults = []
    # Model by model, so that the timings behind a ratio are taken close together.
    for key in dict.fromkeys(ROWS.values()):
        for contestant, found in results.items():
            rows = [name for name in ROWS if ROWS[name] == key and name in args.only]
            if contestant != OURS:
                rows = [n for n in rows if n in WORKLOADS and contestant in WORKLOADS[n].samples]
            if rows:
                found |= (
                    cold_start(args) if rows == ["cold-start"] else launch(args, contestant, rows)
                )
                faults += [f"{contestant} did not finish {n}." for n in rows if n not in found]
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
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "bench.md").write_text(text)
    (args.out / "bench.json").write_text(json.dumps({"settings": flags, "results": results}))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
