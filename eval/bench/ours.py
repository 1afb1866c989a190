"""jaxinterp's rows, each through the public interface and in float32."""

import contextlib
import functools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import growth
import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from worker import Job, Row, peak_memory, reset_peak_memory, timed, warm_up_once
from workloads import (
    CONFIGS,
    GPT2,
    PYTHIA,
    RANDOM_MODELS,
    WORKLOADS,
    Workload,
    generation,
    replies,
    workload,
)

import jaxinterp as ji
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import card_spec, random_network
from jaxinterp.nn.block import block_shapes
from jaxinterp.nn.spec import Spec
from jaxinterp.sweeps import api, ledger


@functools.cache
def load(name: str, random_weights: bool) -> ji.Model:
    if name in CONFIGS:
        model = ji.Model(random_network(make_spec(CONFIGS[name])), config=CONFIGS[name])
        model.save(RANDOM_MODELS / name)
        return model
    return ji.Model(random_network(card_spec(name))) if random_weights else ji.load(name)


def sweep(model: ji.Model, work: Workload, run: Any = None, **options: Any) -> xr.DataArray:
    last = {"position": -1} if work.axis in ("neuron", "expert") else {}
    where = ji.at(work.site, layer=list(work.layers), **{work.axis: list(work.indices)}, **last)
    return (ji.sweep if run is None else run)(
        model,
        work.base,
        ji.zero(where) if work.source is None else ji.patch(where, source=work.source),
        over=("layer", work.axis),
        metric=getattr(ji.metrics, work.metric)(work.answers, work.others),
        **options,
    )


def compile_time(work: Callable[[], object]) -> float:
    """The seconds that `work` spends on lowering and compiling."""
    spent: list[float] = []

    def listen(event: str, seconds: float, **_: object) -> None:
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            spent.append(seconds)

    jax.monitoring.register_event_duration_secs_listener(listen)
    work()
    jax.monitoring.unregister_event_duration_listener(listen)
    return sum(spent)


def tuned_flops(spec: Spec, work: Workload) -> float:
    """The weight matmuls of the hand-tuned neuron sweep, counted apart from the engine."""
    block = 2 * sum(np.prod(shape) for shape in block_shapes(spec, 0).values() if len(shape) == 2)
    unembed = 2 * spec.width * (spec.vocab if work.metric == "indirect_effect" else 2)
    cells = sum((spec.layers - 1 - layer) * block + unembed for layer in work.layers)
    unedited = 2 * len(work.base[0]) * spec.layers * block
    return float(len(work.base) * (len(work.indices) * cells + unedited))


@functools.cache
def warm_up(job: Job, name: str) -> float:
    """The seconds that a sweep's first run spends on compiling."""
    work = workload(name, job.quick)
    jax.clear_caches()  # so that each row pays for all of its own compiles
    return compile_time(lambda: sweep(load(work.model, job.random_weights), work))


def sweep_row(job: Job, name: str) -> Row:
    work = workload(name, job.quick)
    model, compiling = load(work.model, job.random_weights), warm_up(job, name)
    reset_peak_memory()
    seconds, result = timed(lambda: sweep(model, work))
    return {
        "seconds": seconds,
        "peak_bytes": peak_memory(),
        "matmul_rate": matmul_rate(),
        "compile_seconds": compiling,
        "flops": float(result.attrs["flops"]),
        "plain_flops": float(result.attrs["plain_flops"]),
        "tuned_flops": tuned_flops(model.spec, work) if work.axis == "neuron" else None,
        "values": result.values.tolist(),
        "device": jax.devices()[0].device_kind,
        "version": f"jax {jax.__version__}",
    }


def matmul_rate() -> float:
    """XLA's best rate on a plain float32 matmul, over a square one and those of a block."""
    product = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    rows = 1024 if jax.default_backend() == "cpu" else 16384
    rates = []
    for m, k, n in ((2048, 2048, 2048), (rows, 768, 3072), (rows, 3072, 768)):
        a, b = jnp.ones((m, k)), jnp.ones((k, n))
        times = [timed(lambda a=a, b=b: product(a, b).block_until_ready())[0] for _ in range(8)]
        rates.append(2 * m * k * n / np.median(times[1:]))
    return float(max(rates))


def attribution(job: Job) -> Row:
    model, work = load(GPT2, job.random_weights), workload("heads", job.quick)
    exact = sweep(model, work)
    compiling = compile_time(lambda: sweep(model, work, ji.attribute))
    seconds, estimate = timed(lambda: sweep(model, work, ji.attribute))
    effects = [(r - r.baseline).mean("prompt").values.ravel() for r in (exact, estimate)]
    return {
        "seconds": seconds,
        "compile_seconds": compiling,
        "cells": work.cells,
        "correlation": float(np.corrcoef(*effects)[0, 1]),
    }


def features(job: Job) -> Row:
    """Zeroing each feature of a random top-32 dictionary, beside 1,000 neurons of its layer."""
    model, work, layer = load(GPT2, job.random_weights), WORKLOADS["heads"], 6
    size, neurons = (256, 8) if job.quick else (24_576, 1000)
    decoder = np.random.default_rng(0).normal(size=(size, model.spec.width)) / model.spec.width**0.5
    model = model.attach(
        ji.features.Dictionary(decoder.T, decoder, site="resid_post", layer=layer, k=32)
    )
    metric = ji.metrics.logit_diff(work.answers, work.others)
    selections = {
        "feature": ji.at("features", layer=layer, position=-1),
        "neuron": ji.at("mlp_post", layer=layer, position=-1, neuron=range(neurons)),
    }
    row: Row = {}
    for axis, where in selections.items():
        run = functools.partial(
            ji.sweep, model, work.base, ji.zero(where), over=axis, metric=metric
        )
        first, _ = timed(run)
        before = time.process_time()
        seconds, result = timed(run)
        row[axis] = {
            "cells": result.sizes[axis],
            "changed": int((result != result.baseline).any("prompt").sum()),
            "seconds": seconds,
            "cpu_seconds": time.process_time() - before,
            "first_seconds": first,
        }
    return row


def probes(job: Job) -> Row:
    """Probes of GPT-2's width with 100 classes, with their shuffled controls."""
    count, prompts = (2, 200) if job.quick else (12, 2000)
    rng = np.random.default_rng(0)
    labels = rng.integers(100, size=prompts)
    values = rng.normal(size=(count, prompts, 768)) + 0.2 * rng.normal(size=(100, 768))[labels]
    recorded = ji.named(values.astype(np.float32), "layer", "prompt", "embed")
    seconds, result = timed(lambda: ji.probes.fit(recorded, labels))
    score = float(result["score"].mean())
    return {"seconds": seconds, "probes": count, "prompts": prompts, "score": score}


def classify(job: Job) -> Row:
    """Signed neurons with logits, which is the costliest kind, against every heuristic."""
    from jaxinterp import arithmetic

    neurons = 8 if job.quick else 3200
    op1, op2 = np.divmod(np.arange(300 * 300), 300)
    activations, logits = np.random.default_rng(0).standard_normal(
        (2, neurons, op1.size), np.float32
    )
    seconds, result = timed(
        lambda: arithmetic.classify(activations, op1, "+", op2, logits=logits, signed=True)
    )
    return {"seconds": seconds, "neurons": neurons, "heuristics": result.sizes["heuristic"]}


@contextlib.contextmanager
def store_clock() -> Iterator[list[float]]:
    """The seconds of each call into the store's code, which does all its work in those calls."""
    spent: list[float] = []

    def clocked(call: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **options: Any) -> Any:
            seconds, result = timed(lambda: call(*args, **options))
            spent.append(seconds)
            return result

        return wrapper

    methods = ("__init__", "read", "write", "write_baseline", "finish", "__exit__")
    with contextlib.ExitStack() as stack:
        for owner, name in [(api, "manifest"), *((ledger.Store, name) for name in methods)]:
            stack.enter_context(mock.patch.object(owner, name, clocked(getattr(owner, name))))
        yield spent


def storing(job: Job) -> Row:
    """The time in the store's code, and whole runs with and without a store, which vary more."""
    work = workload("neurons", job.quick)
    run = functools.partial(sweep, load(PYTHIA, job.random_weights), work)
    shares, ratios = [], []
    with tempfile.TemporaryDirectory() as folder, store_clock() as spent:
        run()
        run(store=f"{folder}/first")  # also hashes the weights
        first = sum(spent)
        for turn in range(1 if job.quick else 5):
            spent.clear()
            order = [None, f"{folder}/{turn}"][:: 1 if turn % 2 else -1]
            seconds = {bool(path): timed(functools.partial(run, store=path))[0] for path in order}
            shares.append(sum(spent) / seconds[True])
            ratios.append(seconds[True] / seconds[False])
    return {"share": float(np.median(shares)), "ratios": ratios, "first_seconds": first}


def noise(job: Job) -> Row:
    """The noise that a neuron sweep reports, beside its real error against float64."""
    work = replace(WORKLOADS["neurons"], layers=(6, 9, 11), indices=tuple(range(16)))
    narrow = load(PYTHIA, job.random_weights)

    def effects(dtype: str) -> tuple[np.ndarray, float]:
        with warnings.catch_warnings(action="ignore"):
            found = sweep(jax.tree.map(lambda weight: weight.astype(dtype), narrow), work)
        return (found - found.baseline).values, found.attrs["noise"]

    with jax.enable_x64():
        exact, _ = effects("float64")
    row: Row = {"effect": float(np.median(np.abs(exact)))}
    for dtype in ("float32", "bfloat16"):
        found, reported = effects(dtype)
        row[dtype] = reported, float(np.sqrt(np.square(found - exact).mean()))
    return row


def first_result(job: Job) -> Row:
    """run.py times this process from outside."""
    model, work = load(GPT2, job.random_weights), workload("heads", job.quick)
    return {"compile_seconds": compile_time(lambda: sweep(model, work))}


def generate(job: Job) -> Row:
    work = generation(job.quick)
    # Without a tokenizer nothing ends a text early, as with the peer.
    model = ji.Model(load(work.model, job.random_weights).network)
    run = functools.partial(model.generate, work.prompts, max_tokens=work.tokens)
    warm_up_once(job.contestant, run)
    seconds, tokens = timed(run)
    return {"seconds": seconds, "tokens": tokens}


def graded(job: Job) -> Row:
    """The sweep is timed with its compiling, and the loop of `evaluate` without."""
    work = replies(job.quick)
    model, answers = ji.load(work.model), list(work.questions.values())
    prompts = ji.Prompts.chat(model, work.conversations)
    tasks = list(map(ji.eval.Task, work.conversations, answers))
    edit = ji.zero(ji.at("z", layer=work.layers, head=work.heads))
    metric = ji.metrics.graded(answers, max_tokens=work.tokens)

    def evaluate(layer: int, head: int) -> list[str]:
        edit = ji.zero(ji.at("z", layer=layer, head=head))
        return ji.eval.evaluate(model, tasks, edit, max_tokens=work.tokens).output.values.tolist()

    seconds, result = timed(
        lambda: ji.sweep(model, prompts, edit, over=("layer", "head"), metric=metric)
    )
    evaluate(*work.sample[0])
    loop_seconds, looped = timed(lambda: [evaluate(*cell) for cell in work.sample])
    cells = (result.replies.sel(layer=layer, head=head).values for layer, head in work.sample)
    texts = [[text for (text,) in cell] for cell in cells]
    return {
        "seconds": seconds,
        "texts": texts,
        "loop": {"seconds": work.scaled(loop_seconds), "texts": looped},
    }


OTHER_ROWS = {
    "replies": graded,
    "generation": generate,
    "growth": growth.growth,
    "length": growth.length,
    "attribution": attribution,
    "features": features,
    "probes": probes,
    "classify": classify,
    "storing": storing,
    "noise": noise,
    "cold-start": first_result,
}


def measure(job: Job, name: str) -> Row:
    return sweep_row(job, name) if name in WORKLOADS else OTHER_ROWS[name](job)


if __name__ == "__main__":
    Job.from_argv().serve(measure)
