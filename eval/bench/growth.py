"""How each tool's time and memory grow with its input, on a small model with random weights."""

import contextlib
import ctypes
import functools
import platform
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from worker import Job, Row, current_memory, peak_memory, reset_peak_memory, timed

import jaxinterp as ji
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import random_network

CONFIG = {
    "model_type": "llama",
    "vocab_size": 4096,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 8192,
}
METRIC = ji.metrics.log_prob(7)
HEADS = {"over": ("layer", "head"), "metric": METRIC}

# A case is made for an input of some size, and gives the call to time.
Case = Callable[[int], Callable[[], Any]]


@functools.cache
def model() -> ji.Model:
    return ji.Model(random_network(make_spec(CONFIG)))


def tokens(count: int, length: int = 8, seed: int = 0) -> list[list[int]]:
    return np.random.default_rng(seed).integers(4096, size=(count, length)).tolist()


def on_prompts(tool: Callable[[Any, Any], Any]) -> Case:
    return lambda count: functools.partial(tool, tokens(count), tokens(count, seed=1))


def last_heads(source: Any) -> ji.Edit:
    return ji.patch(ji.at("z", position=-1), source)


def lens(count: int) -> Callable[[], Any]:
    stream = model().record(tokens(count), ji.at("resid_post", position=-1))
    return lambda: ji.lens.residual(model(), stream, top=3)


def neuron_cells(tool: Callable[..., Any], **options: Any) -> Case:
    def case(count: int) -> Callable[[], Any]:
        edit = ji.zero(ji.at("mlp_post", layer=1, neuron=range(count), position=-1))
        return lambda: tool(model(), tokens(64), edit, over="neuron", metric=METRIC, **options)

    return case


def cases() -> Iterator[tuple[str, str, int, Case]]:
    """A tool, what grows, its smaller size, and the case.

    Each smaller number of prompts just fills one chunk. Below that, the chunk itself grows.
    """
    m, circuits, last = model(), ji.circuits, ji.at("resid_post", position=-1)
    own = ji.metrics.next_token(lambda logits: logits[{"vocab": 7}])
    circuit = circuits.Circuit(heads=[(1, 0)])
    by_prompts: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
        "record": (1200, lambda b, _: m.record(b, last)),
        "measure": (1200, lambda b, _: ji.measure(m, b, metric=METRIC)),
        "sweep": (950, lambda b, s: ji.sweep(m, b, last_heads(s), **HEADS)),
        "sweep, own metric": (
            950,
            lambda b, s: ji.sweep(m, b, last_heads(s), over=("layer", "head"), metric=own),
        ),
        "attribute": (950, lambda b, s: ji.attribute(m, b, last_heads(s), **HEADS)),
        "path_patch": (
            950,
            lambda b, s: circuits.path_patch(m, b, last_heads(s), to="logits", **HEADS),
        ),
        "attribute_edges": (
            500,
            lambda b, s: circuits.attribute_edges(m, b, source=s, metric=METRIC),
        ),
        "faithfulness": (
            390,
            lambda b, _: circuits.faithfulness(m, b, circuit, metric=METRIC, ablation="zero"),
        ),
        "generate": (4500, lambda b, _: m.generate(b, max_tokens=8)),
        "probes": (1200, lambda b, _: ji.probes.scan(m, b, [row[-1] % 2 for row in b])),
    }
    for name, (count, tool) in by_prompts.items():
        yield name, "prompts", count, on_prompts(tool)
    yield "lens", "prompts", 1200, lens
    yield "sweep", "cells", 64, neuron_cells(ji.sweep)
    yield "attribute", "cells", 64, neuron_cells(ji.attribute)
    yield "path_patch", "cells", 64, neuron_cells(circuits.path_patch, to="logits")
    yield "generate", "tokens", 16, lambda n: lambda: m.generate(tokens(8), max_tokens=n)


def measured(call: Callable[[], Any]) -> tuple[float, int]:
    """The median seconds of calls that compile nothing, and the most memory that one adds."""
    times, added = list[float](), 0
    for _ in range(4):
        # What the allocator kept from earlier calls would hide what this one takes.
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)
        before = current_memory()
        reset_peak_memory()
        with compilations() as compiled:
            seconds, _ = timed(lambda: jax.block_until_ready(call()))
        if not compiled:
            times.append(seconds)
            added = max(added, peak_memory() - before)
        if sum(times) > 5:
            break
    return statistics.median(times), added


def growth(job: Job) -> Row:
    rows = []
    for tool, what, size, case in cases():
        sizes = (2, 4) if job.quick else (size, 10 * size)
        (short, low), (long, high) = (measured(case(count)) for count in sizes)
        rows.append([tool, what, *sizes, long / short, low, high])
    return {"tools": rows}


def length(job: Job) -> Row:
    """A head sweep of one long prompt, and the compilations that many lengths take."""
    added = {}
    for count in (32, 64) if job.quick else (2048, 8192):
        edit = ji.zero(ji.at("z", layer=2))
        before = current_memory()
        reset_peak_memory()
        ji.sweep(model(), tokens(1, count), edit, over="head", metric=METRIC)
        added[count] = peak_memory() - before
    calls = {
        "run": lambda prompts: model().run(prompts),
        "record": lambda prompts: model().record(prompts, ji.at("z", layer=1)),
        "measure": lambda prompts: ji.measure(model(), prompts, metric=METRIC),
        "generate": lambda prompts: model().generate(prompts, max_tokens=4),
    }
    lengths = range(2, 8 if job.quick else 101, 2)
    compiles = {}
    for name, call in calls.items():
        jax.clear_caches()
        with compilations() as compiled:
            for count in lengths:
                call(tokens(1, count))
        compiles[name] = len(compiled)
    return {"added": added, "lengths": len(lengths), "compiles": compiles}


@contextlib.contextmanager
def compilations() -> Iterator[list[float]]:
    """A list that gains the seconds of each compilation."""
    seen: list[float] = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith("backend_compile_duration"):
            seen.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
