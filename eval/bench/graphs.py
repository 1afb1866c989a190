"""Draw attribution graphs of 2,000 neurons, and have PyTorch compute the same ones.

PyTorch's side is `torch_graph.py`. It is given our nodes, and runs in a process of its own after
ours. Before that, while the process is fresh, a graph of 500 tokens is drawn under a memory budget.
Exits with 1 if that budget is exceeded, or if an edge differs by more than 1e-3 of the largest.
Speed never fails a run.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from growth import measured
from worker import timed
from workloads import CHAT, GPT2

import jaxinterp as ji

PROMPT = "The capital of the state that contains Dallas is the city of"  # 12 tokens
NODES, ROUNDS, TOLERANCE = 2000, 3, 1e-3
KEYS = ["kind", "layer", "position", "index"]
LONG_TOKENS, FEW_NODES, BUDGET = 500, 4, 600 * 10**6


def keeps_its_budget() -> bool:
    """Measure the memory that a warm call adds. The result counts here, and not in the budget."""
    model = ji.load(GPT2)
    ids = np.resize(model.tokenize(PROMPT)[0], LONG_TOKENS).tolist()
    seconds, added = measured(
        lambda: ji.circuits.graph(model, [ids], " Austin", FEW_NODES, memory=BUDGET, progress=False)
    )
    print(f"{GPT2}, {LONG_TOKENS} tokens and {FEW_NODES} neurons")
    print(f"  {seconds:.1f} s, and {added / 1e6:.0f} MB added under memory={BUDGET / 1e6:.0f}MB")
    return added <= BUDGET


def beside_torch(name: str, python: str) -> bool:
    model = ji.load(name)
    first, graph = timed(lambda: ji.circuits.graph(model, PROMPT, max_nodes=NODES, progress=False))
    ours, theirs = [], []
    with tempfile.TemporaryDirectory() as folder:
        job = {"model": name, "ids": model.tokenize(PROMPT)[0]}
        Path(folder, "job.json").write_text(json.dumps(job | graph.nodes[KEYS].to_dict("list")))
        for _ in range(ROUNDS):
            ours.append(
                timed(lambda: ji.circuits.graph(model, PROMPT, None, NODES, progress=False))[0]
            )
            command = [python, str(Path(__file__).with_name("torch_graph.py")), folder]
            theirs.append(float(subprocess.check_output(command, text=True).split()[-1]))
        difference = np.abs(np.load(Path(folder, "weights.npy")) - graph.weights).max()
    leads, largest = np.divide(theirs, ours), np.abs(graph.weights).max()
    unexplained = np.abs(graph.weights.sum(1, float) + graph.nodes.bias - graph.nodes.value).max()
    print(f"{name}, {len(graph.tokens)} tokens")
    print(f"  {statistics.median(ours):.1f} s, and {first:.1f} s with compiling")
    print(f"  {np.median(leads):.1f}x PyTorch ({leads.min():.1f} to {leads.max():.1f})")
    print(f"  Edges of up to {largest:.0f} differ from PyTorch's by {difference:.1e} at most.")
    print(f"  Edges and bias miss a node's value by {unexplained:.1e} at most.")

    mixed = ji.circuits.graph(ji.load(name, dtype="mixed"), PROMPT, None, NODES, progress=False)
    both = graph.nodes.reset_index(names="a").merge(mixed.nodes.reset_index(names="b"), on=KEYS)
    wide, narrow = graph.weights[np.ix_(both.a, both.a)], mixed.weights[np.ix_(both.b, both.b)]
    error = np.linalg.norm(wide - narrow) / np.linalg.norm(wide)
    print(f"  Mixed has {len(both)} of the {len(graph.nodes)} nodes. Edges differ by {error:.1e}.")
    return bool(difference <= TOLERANCE * largest)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has torch")
    python = parser.parse_args().peer_python
    passed = [keeps_its_budget(), *(beside_torch(name, python) for name in (GPT2, CHAT))]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
