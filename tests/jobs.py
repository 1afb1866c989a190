"""Work that the tests run in processes of their own."""

import dataclasses
import functools
import json
import multiprocessing
import os
import pickle
import signal
from pathlib import Path

import jax
import numpy as np
import pytest
import tiny

import jaxinterp as ji
from jaxinterp.engine import devices

# Padded, and of a number that neither 2 nor 4 devices divide.
BASE = [[5, 6, 7, 8], [9, 10, 11], [12, 13, 14, 15]]
SOURCE = [[5, 20, 21, 22], [9, 23, 24], [12, 25, 26, 27]]
ANSWERS, OTHERS = [30, 31, 32], [33, 34, 35]
MESHES = {f"{d}x{m}": {"data": d, "model": m} for d, m in ((4, 1), (2, 2), (1, 4))}


def start(job, *arguments, devices=1):
    """Run a job in a new process. Forking from a server spares each one JAX's slow import."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["jaxinterp.sweeps.attribution", "jaxinterp.metrics", "pytest"])
    process = context.Process(target=_on_devices, args=(devices, job, *arguments))
    process.start()
    return process


def _on_devices(count, job, *arguments):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", count)
    job(*arguments)


def wait(*processes):
    """Their exit codes. None is left running, whatever happens."""
    try:
        for process in processes:
            process.join(600)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def heads(model, run=None, **options):
    edit = ji.patch(ji.at("z"), source=SOURCE)
    metric = ji.metrics.logit_diff(ANSWERS, OTHERS)
    return (run or ji.sweep)(model, BASE, edit, over=("layer", "head"), metric=metric, **options)


def everything(model):
    """One result of each kind, as NumPy arrays."""
    from jaxinterp.storage.identity import weights_digest

    edit = ji.zero(ji.at("k", layer=1, head=1))
    neurons = ji.sweep(
        model,
        [*BASE, [1, 2]],
        ji.mean(ji.at("mlp_post", layer=1, position=-1), reference=SOURCE),
        over="neuron",
        metric=ji.metrics.kl(),
    )
    recorded = model.record(BASE, ji.at("z", layer=1), edit)
    return {
        "digest": np.array(list(weights_digest(model.network).encode())),
        "run": np.asarray(model.run(BASE, edit).unwrap("prompt", "position", "vocab")),
        "record": np.asarray(recorded.unwrap("prompt", "position", "head", "head_dim")),
        "generate": np.array(model.generate(BASE, edit, max_tokens=3)),
        "heads": heads(model).values,
        "neurons": neurons.values,
        "attribute": heads(model, ji.attribute).values,
    }


def fetching_tools(model):
    """The tools that bring activations or weights to the host, which several hosts make hard."""
    stream = model.record(BASE, ji.at("resid_post", position=-1))
    metric = ji.metrics.next_token(lambda logits: logits[{"vocab": 3}])
    hook = "blocks.1.attn.hook_z", lambda z, hook: 2 * z
    return {
        "lens": ji.lens.residual(model, stream).values,
        "neurons": ji.lens.neurons(model, 1).values,
        "direct": ji.lens.direct_attribution(model, BASE, ANSWERS)["heads"].values,
        "hooks": model.run_with_hooks(BASE, [hook]),
        "edges": ji.circuits.attribute_edges(model, BASE, source=SOURCE, metric=metric).values,
        "probes": ji.probes.scan(model, [*BASE, *SOURCE] * 2, [0, 1] * 6, layer=1)["score"].values,
    }


@functools.cache
def on_one_device():
    return everything(tiny.load("llama"))


def features(model, **options):
    model, metric = (
        model.attach(tiny.dictionary(model, k=4)),
        ji.metrics.logit_diff(ANSWERS, OTHERS),
    )
    edit = ji.zero(ji.at("features", layer=1, position=-1))
    return ji.sweep(model, BASE, edit, over="feature", metric=metric, **options)


def round_rotation_otherwise(folder):
    """Move the last bits of a model's rotary frequencies, as another processor's rounding does."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.get("rope_parameters") or config
    rope["rope_theta"] *= 1 + 1e-15
    (folder / "config.json").write_text(json.dumps(config))


def half_done(path):
    assert heads(tiny.load("llama"), store=path, chunk=2, shard=(0, 2)).isnull().any()


def on_meshes(folder):
    found = {}
    for name, mesh in MESHES.items():
        model = ji.load(tiny.folder("llama"), mesh=mesh)
        block = model.network.blocks[0]
        # The test of two hosts runs everything on the other meshes.
        found[name] = everything(model) if name == "2x2" else {"heads": heads(model).values}
        found[name]["shards"] = {k: w.addressable_shards[0].data.shape for k, w in block.items()}
    found["resumed"] = heads(tiny.load("llama"), store=f"{folder}/store", mesh=MESHES["2x2"])
    found["features"] = features(ji.load(tiny.folder("llama"), mesh=MESHES["2x2"]))
    Path(folder, "found").write_bytes(pickle.dumps(found))


def hybrid_mixture(mesh=None):
    """Sweep and generate with a model that has both delta layers and experts."""
    model = ji.load(tiny.folder("qwen3_5_moe_text"), mesh=mesh)
    edit, metric = ji.zero(ji.at("expert_out")), ji.metrics.logit_diff(ANSWERS, OTHERS)
    block = model.network.blocks[0]
    return {
        "experts": ji.sweep(model, BASE, edit, over=("layer", "expert"), metric=metric).values,
        "heads": heads(model).values,
        "generate": np.array(model.generate(BASE, max_tokens=3)),
        "shards": {name: w.addressable_shards[0].data.shape for name, w in block.items()},
    }


def hybrid_mixture_on_mesh(folder, mesh):
    Path(folder, "found").write_bytes(pickle.dumps(hybrid_mixture(mesh)))


def edit_on_host(folder, port, host):
    from jaxinterp.cli.hosts import join

    join(distributed=False, coordinator=f"127.0.0.1:{port}", processes=2, process_id=host)
    model = ji.load(tiny.folder("gpt2"), mesh={"model": 2})
    edited = model.with_weight("W_V", tiny.load("gpt2").weight("W_V") * 2)
    edited = edited.with_weight("W_U", model.weight("W_U") * 2)
    assert edited.network.blocks[1]["v"].sharding == model.network.blocks[1]["v"].sharding
    assert edited.network.outer["unembed"].sharding == model.network.outer["embed"].sharding
    edited.save(folder)


def on_host(folder, port, process_id):
    from jaxinterp.cli.hosts import join

    address = f"127.0.0.1:{port}"
    writes = join(distributed=False, coordinator=address, processes=2, process_id=process_id)
    # "data" spans the hosts in the first mesh, and "model" in the second.
    found = {"4x1": everything(ji.load(tiny.folder("llama"), mesh=MESHES["4x1"]))}
    model = ji.load(tiny.folder("llama"), mesh=MESHES["1x4"])
    found["1x4"] = everything(model)
    found["fetched"] = fetching_tools(model)
    found["gpu"] = jax.config.values["jax_cuda_visible_devices"]
    found |= {"resumed": heads(model, store=f"{folder}/store"), "writes": writes}
    with pytest.raises(ji.InputError, match="beyond rounding"):
        heads(model, store=f"{folder}/stale")
    Path(folder, str(process_id)).write_bytes(pickle.dumps(found))
    jax.distributed.shutdown()


def lower_sweep(network, base, edit, over, metric, memory="30GB"):
    """Trace and lower a sweep's unedited runs and its first tile, with no weight in memory.

    Returns the program, the sweep's planned cost and the weights' bytes on each device.
    """
    from jaxinterp.engine import costs
    from jaxinterp.engine.jobs import Job
    from jaxinterp.planning import tools
    from jaxinterp.sweeps import tiles
    from jaxinterp.sweeps.base_run import BaseRun
    from jaxinterp.sweeps.exact import ExactRunner
    from jaxinterp.sweeps.plan import Planner
    from jaxinterp.sweeps.problem import make_problem

    def first_tile(network):
        problem = make_problem(ji.Model(network), base, edit, over, metric)
        kind, todo = ExactRunner(problem), np.arange(len(problem.cells))
        planner = Planner(kind, todo, Job(costs.budget(network, memory)), None)
        chunk = next(planner.job.chunks(problem.scorer.batch.lengths, planner.need))
        run, tile = BaseRun(problem, chunk.rows, planner.keep), planner.plan(chunk, todo).tiles[0]
        return tiles.score(run, tile, kind.run(run, tile))

    cost = tools.sweep(ji.Model(network), base, edit, over=over, metric=metric, memory=memory)
    return jax.jit(first_tile, keep_unused=True).lower(network), cost, costs.weight_bytes(network)


def lower_35b(folder):
    """Lower an expert sweep of all 40 layers, and compile one of a delta and an attention layer."""
    from jaxinterp.loading.networks import abstract_network, card_spec
    from jaxinterp.nn.sharding import make_mesh

    base = np.random.default_rng(0).integers(1000, size=(4, 16)).tolist()
    edit, over = ji.zero(ji.at("expert_out", position=-1)), ("layer", "expert")

    def lowered(spec, dtype):
        network = abstract_network(spec, dtype, make_mesh({"model": 2}))
        return lower_sweep(network, base, edit, over, ji.metrics.logit_diff([1] * 4, [2] * 4))

    # Compile what an accelerator would run, which takes several experts' matrices in one step.
    jax.lax.platform_dependent = lambda *arguments, default, **_: default(*arguments)
    spec = card_spec("Qwen/Qwen3.5-35B-A3B")
    with devices.planning_for(devices.KNOWN["h100"]):
        whole, cost, weights = lowered(spec, "mixed")
        # In float32, because XLA would copy 16-bit weights to widen them for a CPU.
        two_layers = dataclasses.replace(spec, mixers=spec.mixers[2:4], mlps=spec.mlps[:2])
        short, short_cost, short_weights = lowered(two_layers, "float32")
    compiled = short.compile()
    found = {
        "partitioned": "num_partitions = 2" in whole.as_text(),
        "cost": cost,
        "weights": weights,
        "short_cost": short_cost,
        "short_weights": short_weights,
        "short_arguments": compiled.memory_analysis().argument_size_in_bytes,
        "short_temporaries": compiled.memory_analysis().temp_size_in_bytes,
        "short_text": compiled.as_text(),
    }
    Path(folder, "found").write_bytes(pickle.dumps(found))


def lower_70b(folder):
    """Lower a head sweep of all 80 layers, and compile one of two."""
    from jaxinterp.loading.networks import abstract_network, card_spec
    from jaxinterp.nn.sharding import make_mesh

    base, source = np.random.default_rng(0).integers(1000, size=(2, 16, 32)).tolist()
    edit, over = ji.patch(ji.at("z"), source=source), ("layer", "head")
    metric = ji.metrics.indirect_effect([1] * 16, [2] * 16)

    def lowered(spec):
        network = abstract_network(spec, "float32", make_mesh({"model": 8}))
        return lower_sweep(network, base, edit, over, metric)

    spec = card_spec("meta-llama/Meta-Llama-3-70B")
    whole, cost, weights = lowered(spec)
    # Compiling 80 layers as one program would be slow, so XLA's own count is for two.
    short, _, short_weights = lowered(dataclasses.replace(spec, mixers=spec.mixers[:2]))
    found = {
        "cost": cost,
        "partitioned": "num_partitions = 8" in whole.as_text(),
        "weights": weights,
        "short_weights": short_weights,
        "short_arguments": short.compile().memory_analysis().argument_size_in_bytes,
        "allocated": sum(array.nbytes for array in jax.live_arrays()),
    }
    Path(folder, "found").write_bytes(pickle.dumps(found))


def replies(**options):
    """Sweep two edits of four heads, on four prompts."""
    where = ji.at("z", layer=[0, 3], head=[0, 1])
    edits = {"factor": {factor: ji.scale(where, factor) for factor in (0.0, -1.0)}}
    prompts, answers = ["12+34=", "8+61=", "50+27=", "1+2="], ["46", "69", "77", "3"]
    options = {"metric": ji.metrics.graded(answers, max_tokens=2), "chunk": 1, **options}
    return ji.sweep(ji.load("embedded"), prompts, edits, over=("layer", "head"), **options)


def until_killed(path, chunk, pattern, count, sweep=None):
    """Sweep, and die by SIGKILL just before a file that matches is put in place once too often."""
    from jaxinterp.storage import store

    store.FLUSH_SECONDS, store.FOLD_SECONDS, store.TIME_SHARE = 0, 0, np.inf
    replace, left = os.replace, count

    def replace_or_die(old, new):
        nonlocal left
        left -= Path(new).match(pattern)
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)
        replace(old, new)

    os.replace = replace_or_die
    sweep = sweep or functools.partial(heads, tiny.load("llama"))
    sweep(store=path, chunk=chunk)


def killed_while_writing(path):
    from jaxinterp.files.output import write_atomic
    from jaxinterp.storage.folders import JsonFolder

    class Series(JsonFolder):
        MANIFEST = "series.json"

    with Series(path, {}, None):
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        write_atomic(path / "steps" / "step0.npz", b"half")


def shard(path, index):
    heads(tiny.load("llama"), store=path, chunk=2, shard=(index, 2))


def graded_on_a_mesh():
    model, edit = ji.load("embedded"), ji.zero(ji.at("z", layer=0))
    metric = ji.metrics.graded(["46", "69", "3"], max_tokens=4, samples=2, temperature=1.0)
    results = [
        ji.sweep(model, ["12+34=", "8+61=", "1+2="], edit, over="head", metric=metric, mesh=mesh)
        for mesh in (None, MESHES["2x2"])
    ]
    assert results[0].equals(results[1])


def draw_graph_on_a_mesh(ids, path):
    ji.circuits.graph(tiny.load("gpt2"), [ids], max_nodes=24, mesh=MESHES["2x2"]).save(path)


def fit_lens_on_a_mesh(texts, skip, path):
    model = ji.load(tiny.folder("gpt2"), mesh=MESHES["2x2"])
    ji.lens.jacobian(model, texts, skip=skip, progress=False).save(path)
