"""Tiny random checkpoints of every family: 3 layers, width 32, 4 heads, 48 neurons, 101 tokens."""

import contextlib
import functools
import gc
from pathlib import Path

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax.extend.mlir import ir

import jaxinterp as ji

REFERENCES = Path(__file__).parent / "references"
FIRST_RELEASE = ("llama", "qwen2", "qwen3", "gpt_neox", "gpt2", "gptj", "olmo2", "olmo3")
DENSE = (*FIRST_RELEASE, "mistral", "gemma2", "gemma3_text")  # all attention, and no experts
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text")
MIXTURES = ("qwen3_5_moe_text", "qwen3_moe", "olmoe", "mixtral")
FAMILIES = (*DENSE, *dict.fromkeys(HYBRIDS + MIXTURES))
VARIANTS = tuple(sorted(path.name for path in (REFERENCES / "tiny").glob("*-*")))

# These two are here, and not in conftest.py, so that they reach the tests' subprocesses as well.
# Tracing makes millions of objects that live on in JAX's caches.
gc.set_threshold(100_000, 20, 20)
# JAX loads every MLIR dialect anew for each program, which takes a tenth of the tests' time.
# A program that is lowered in the middle of another still needs a context of its own.
_new_context, _shared_context = mlir.make_ir_context, mlir.make_ir_context()
mlir.make_ir_context = lambda: _shared_context if ir.Context.current is None else _new_context()


def folder(name):
    return REFERENCES / "tiny" / name


@functools.cache
def load(name):
    return ji.load(folder(name))


def dictionary(model, site="resid_post", layer=1, size=40, seed=0, **options):
    """A random one, in which most features are off."""
    spec, rng = model.spec, np.random.default_rng([seed, layer])
    widths = {"z": spec.heads * spec.head_dim, "mlp_post": spec.neurons}
    inputs, outputs = (widths.get(each, spec.width) for each in (site, options.get("writes", site)))
    return ji.features.Dictionary(
        rng.normal(size=(inputs, size)) / inputs**0.5,
        rng.normal(size=(size, outputs)) / outputs**0.5,
        site=site,
        layer=layer,
        encoder_bias=rng.normal(-0.3, 0.3, size),
        decoder_bias=rng.normal(0, 0.1, outputs),
        **options,
    )


@contextlib.contextmanager
def compiles():
    """Yields a list that gains the function's name at each XLA compile, from the disk cache too."""
    seen = []

    def listen(event, duration, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            seen.append(details.get("fun_name", "?"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
