"""Settings for the tests' speed. Their time goes on tracing and compiling, not on running."""

import gc
import os
import re
from importlib import metadata

import compile_cache
import pytest

FLAGS = ["--xla_backend_optimization_level=0"]
if metadata.version("jaxlib").startswith("0.10."):
    FLAGS += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
# A compiled program holds half a megabyte, and six of the 65,530 memory maps that Linux allows.
MOST_PROGRAMS = 3000
# Delta layers, experts and mixed precision take several times as long to compile, so their tests
# count as slow.
COMPILES_MUCH = re.compile(r"hybrid|qwen3_5|qwen3_moe|olmoe|mixtral|test_model_kinds|mixed")


def pytest_configure(config):
    if config.option.markexpr == "hub":
        return
    os.environ.setdefault("XLA_FLAGS", " ".join(FLAGS))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # as `cache_compiled_code` explains
    # Idle BLAS threads spin, on the core that the other worker needs.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Workers, subprocesses and later runs share it, so that nothing is compiled twice.
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        folder = config.rootpath / ".compile_cache"
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
        compile_cache.tidy(folder)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if COMPILES_MUCH.search(item.nodeid) and "test_parity.py" not in item.nodeid:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    """Drop JAX's programs only when there are too many, since later modules use many again."""
    import jax.extend

    if len(jax.extend.backend.get_backend().live_executables()) > MOST_PROGRAMS:
        jax.clear_caches()
        gc.unfreeze()
    gc.collect()
    gc.freeze()  # so that no later collection walks what is alive now


@pytest.fixture(autouse=True)
def savings_of_large_sweeps(request, monkeypatch):
    """A tiny sweep is not worth narrowing, so the tests of sweeps themselves insist on it."""
    if request.path.parent.name in ("language", "layers", "sweeps"):
        monkeypatch.setattr("jaxinterp.sweeps.savings.WORTH_NARROWING", 0)
