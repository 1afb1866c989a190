"""Settings that JAX reads on import. The tests' time goes on compiling, not on running."""

import gc
import os
from importlib import metadata

import pytest

FLAGS = ["--xla_backend_optimization_level=0"]
if metadata.version("jaxlib").startswith("0.10."):
    FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
MOST_PROGRAMS = 700


def pytest_configure(config):
    if config.option.markexpr == "hub":
        return
    os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    # Tracing makes millions of objects that live on in JAX's caches.
    gc.set_threshold(100_000, 20, 20)
    # Workers, subprocesses and later runs share it, so that nothing is compiled twice.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(config.rootpath / ".compile_cache"))


def pytest_collection_finish():
    """Keep the imported modules out of every later garbage collection."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    """Each compiled program that JAX keeps takes a megabyte, and slows the making of the next."""
    import jax.extend

    if len(jax.extend.backend.get_backend().live_executables()) > MOST_PROGRAMS:
        jax.clear_caches()
        gc.collect()
