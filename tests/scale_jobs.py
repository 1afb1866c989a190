"""Every tool on 100 prompts, with each of the package's jitted functions watched."""

import contextlib
import importlib
import pickle
import pkgutil
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import tiny

import jaxinterp as ji

BASE, SOURCE = np.random.default_rng(0).integers(0, 101, (2, 100, 3)).tolist()
METRIC = ji.metrics.log_prob(7)
PATCH, HEADS = ji.patch(ji.at("z", layer=1), SOURCE), {"over": "head", "metric": METRIC}
OWN_METRIC = ji.metrics.next_token(lambda logits: logits[{"vocab": 3}] * by_prompt())
OWN_EDIT = ji.apply(ji.at("z", layer=1), lambda z: z * by_prompt())
STREAM = np.random.default_rng(1).normal(size=(100, 32)).astype("float32")


def by_prompt():
    return ji.named(np.linspace(1, 2, 100), "prompt")


def faithfulness(model, circuit):
    options = {"metric": METRIC, "ablation": "resample", "reference": SOURCE}
    return ji.circuits.faithfulness(model, BASE, circuit, **options)["circuit"]


TOOLS = {
    "run": lambda m: m.run(BASE, PATCH).unwrap("prompt", "position", "vocab"),
    "record": lambda m: m.record(BASE, ji.at("z", layer=2, position=-1, head=0)).unwrap(
        "prompt", "head_dim"
    ),
    "generate": lambda m: m.generate(BASE, max_tokens=3),
    "measure": lambda m: ji.measure(m, BASE, PATCH, metric=METRIC),
    "measure a function": lambda m: ji.measure(m, BASE, PATCH, metric=OWN_METRIC),
    "measure under a function": lambda m: ji.measure(m, BASE, OWN_EDIT, metric=METRIC),
    "sweep": lambda m: ji.sweep(m, BASE, PATCH, **HEADS),
    "sweep a function": lambda m: ji.sweep(m, BASE, PATCH, over="head", metric=OWN_METRIC),
    "attribute": lambda m: ji.attribute(m, BASE, PATCH, **HEADS),
    "path_patch": lambda m: ji.circuits.path_patch(m, BASE, PATCH, to=ji.at("q", layer=2), **HEADS),
    "attribute_edges": lambda m: ji.circuits.attribute_edges(m, BASE, source=SOURCE, metric=METRIC),
    "faithfulness": lambda m: faithfulness(m, ji.circuits.Circuit(heads=[(1, 0)])),
    "edge faithfulness": lambda m: faithfulness(m, ji.circuits.EdgeCircuit([("embed", "logits")])),
    "lens": lambda m: ji.lens.residual(m, ji.named(STREAM, "prompt", "embed")),
    "direct_attribution": lambda m: ji.lens.direct_attribution(m, BASE, 7)["heads"],
    "probes": lambda m: ji.probes.scan(
        m, BASE, np.array(BASE)[:, -1] / 100, kind="regression", layer=[1, 2]
    )["score"],
}
# A user's edit sees all prompts at once, so there is no smaller chunk to go on with.
RETRIED = [name for name in TOOLS if name != "measure under a function"]


@contextlib.contextmanager
def watching(before_call):
    """Call `before_call(function, arguments, options)` whenever a jitted function is dispatched."""
    jitted, replaced = type(jax.jit(abs)), []

    def watched(function):
        def call(*arguments, **options):
            leaves = jax.tree.leaves((arguments, options))
            if not any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
                before_call(function, arguments, options)
            return function(*arguments, **options)

        return call

    for found in pkgutil.walk_packages(ji.__path__, "jaxinterp."):
        if found.name.split(".")[1] in ("engine", "sweeps", "circuits", "lens", "probes"):
            module = importlib.import_module(found.name)
            replaced += [(module, k, v) for k, v in vars(module).items() if isinstance(v, jitted)]
    try:
        for module, name, function in replaced:
            setattr(module, name, watched(function))
        yield
    finally:
        for module, name, function in replaced:
            setattr(module, name, function)


def flops_per_device(tool, model, check=None):
    """A tool's result, and XLA's count of the work in the programs that one device ran.

    `check` sees each call first, and may raise in its place.
    """
    counts, known = [], {}

    def count(function, arguments, options):
        if check is not None:
            check(function, arguments, options)
        leaves, structure = jax.tree.flatten((arguments, options))
        key = function, structure, str([np.shape(leaf) for leaf in leaves])
        if key not in known:
            compiled = function.lower(*arguments, **options).compile()
            known[key] = (compiled.cost_analysis() or {}).get("flops", 0)
        counts.append(known[key])

    with watching(count):
        return np.asarray(TOOLS[tool](model)), sum(counts)


def on_eight_devices(folder):
    model = ji.load(tiny.folder("llama"), mesh={"data": 8})
    results = {tool: flops_per_device(tool, model) for tool in TOOLS}
    Path(folder, "results").write_bytes(pickle.dumps(results))


def real_out_of_memory(folder):
    """What a compiled function raises when it has run before, and now cannot get its memory."""
    large = jax.jit(lambda x: jnp.full(2**26, x))
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    large(jnp.float32(1)).block_until_ready()
    one, limits = jnp.float32(1), resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**26, limits[1]))
    try:
        large(one).block_until_ready()
    except ValueError as error:
        Path(folder, "error").write_bytes(pickle.dumps(error))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
