"""What mixed precision holds and multiplies at Llama-3-8B's shapes, with nothing allocated."""

from collections import Counter

import jax
import jax.numpy as jnp
import pytest

from jaxinterp.engine.costs import weight_bytes
from jaxinterp.engine.devices import Device
from jaxinterp.loading.networks import abstract_network, card_spec

LLAMA = "meta-llama/Meta-Llama-3-8B"
H100 = Device("H100", 63 * 10**9)

COMPILED = """HloModule example

%body.1 (carried: (s32[], f32[8])) -> (s32[], f32[8]) {
  %fusion.1 = f32[8] fusion(%x), backend_config={"window_config":{"estimated_cycles":"100"}}
}

%test.2 (carried: (s32[], f32[8])) -> pred[] {
  %constant.3 = s32[]{:T(128)} constant(63)
}

ENTRY %main.4 (x: f32[8]) -> f32[8] {
  %fusion.2 = f32[8] fusion(%x), backend_config={"window_config":{"estimated_cycles":"7"}}
  %while = (s32[], f32[8]) while(%tuple), condition=%test.2, body=%body.1, metadata={}
}
"""


GPU_COMPILED = """HloModule example

%fused (table: bf16[64,8], first: s32[]) -> bf16[4,8] {
  %table = bf16[64,8] parameter(0)
  %first = s32[] parameter(1)
  ROOT %rows = bf16[4,8] dynamic-slice(%table, %first, %first), dynamic_slice_sizes={4,8}
}

%body (all: bf16[64,8], at: s32[], x: bf16[2,8]) -> f32[2,4] {
  %all = bf16[64,8] parameter(0)
  %at = s32[] parameter(1)
  %x = bf16[2,8] parameter(2)
  %block = bf16[4,8] fusion(%all, %at), kind=kLoop, calls=%fused
  %gemm = (f32[2,4], s8[999]) custom-call(%x, %block), config={"lhs_contracting_dimensions":["1"]}
}

ENTRY %main (x: f32[8]) -> f32[8] {
  %while = f32[8] while(%x), condition=%test, body=%body, config={"known_trip_count":{"n":"16"}}
}
"""


def test_mixed_holds_the_weights_in_16_bits():
    assert 16e9 < weight_bytes(abstract_network(card_spec(LLAMA), "mixed")) <= 16.5e9


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "least", "most"), [("mixed", 0.95, 1), ("float32", 0, 0)])
def test_the_share_of_a_neuron_sweep_that_cuda_runs_in_bfloat16(script, dtype, least, most):
    executables, flops = script("executables"), Counter()
    sweep = executables.trace_sweep(script("workload").workload(), dtype, H100)
    for executable, calls in sweep.calls.items():
        for operands, count in executables.matmul_flops(executable.traced(), "cuda").items():
            flops[operands] += calls * count
    assert least <= flops["bf16", "bf16"] / flops.total() <= most
    # One pass a matrix: 7.5 later layers on average and the readout, for each cell and prompt.
    needed = 16 * 14336 * 100 * 2 * (7.5 * 218_103_808 + 4096 * 128256)
    assert sweep.prompts == 100 and 0.9 < flops.total() / needed < 1.05


def test_matmuls_in_loops_are_counted_by_their_trips(script):
    def looped(x, weight):
        def rows(some):
            return jax.lax.map(jax.jit(lambda row: row @ weight), some)

        return jax.lax.map(rows, x), weight.astype("float32").T @ jnp.ones((7, 2))

    traced = jax.jit(looped).trace(jnp.ones((3, 5, 7), "bfloat16"), jnp.ones((7, 11), "bfloat16"))
    expected = {("bf16", "bf16"): 2 * 3 * 5 * 7 * 11, ("f32", "f32"): 2 * 11 * 7 * 2}
    assert script("executables").matmul_flops(traced, "cuda") == expected


def test_cycles_in_loops_are_counted_by_their_trips(script):
    assert script("tpu_compile").cycles(COMPILED) == 7 + 63 * 100


def test_a_gpu_kernel_is_charged_for_what_it_reads_and_multiplies_on_each_trip(script):
    kernels = script("gpu_compile").kernels(script("compiled_text").parse(GPU_COMPILED))
    assert [kernel[1:] for kernel in kernels] == [
        (16, "", 0, 64 + 4 + 64),
        (16, "bf16", 2 * 2 * 8 * 4, 32 + 64 + 32),
    ]


def test_the_gpu_compiler_is_not_started_with_a_network(script, monkeypatch, capsys):
    gpu_compile = script("gpu_compile")
    for name in gpu_compile.VARIABLES:
        monkeypatch.setenv(name, "")
    monkeypatch.setattr("socket.if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    monkeypatch.setattr(gpu_compile, "h100", lambda: pytest.fail("It went on to the plugin."))
    monkeypatch.setattr("sys.argv", ["gpu_compile.py"])
    with pytest.raises(SystemExit):
        gpu_compile.main()
    assert "make bench-gpu-compile" in capsys.readouterr().err


@pytest.mark.slow
def test_the_tpu_report_compares_mixed_with_bfloat16_on_the_same_tile(script, monkeypatch):
    tpu_compile, outputs = script("tpu_compile"), []

    class Counting(tpu_compile.Chip):
        """Stands in for libtpu, with a cycle for each FLOP of a matmul."""

        def __init__(self):
            self.device, self.sharding = Device("TPU v5e", 5 * 10**6), None
            self.matmul = self._matmul

        def cost(self, traced):
            outputs.append(jax.tree.leaves(traced.out_info)[0])
            return tpu_compile.Cost(script("executables").matmul_flops(traced, "tpu").total(), 0)

    work = script("workload").workload(tiny=True, layers=12)
    monkeypatch.setattr(tpu_compile, "workload", lambda: work)
    layer, readout, *mlps = tpu_compile.report(Counting(), tpu_compile.PARTS)
    assert layer[4] == "1.00" and float(layer[5]) > 1 and readout[4] and len(mlps) == 2
    mixed, narrow = [each for each in outputs if each.ndim == 3][:2]
    assert (mixed.shape, mixed.dtype, narrow.dtype) == (narrow.shape, "float32", "bfloat16")


def test_the_tpu_compiler_is_not_started_without_its_variables(script, monkeypatch, capsys):
    tpu_compile = script("tpu_compile")
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(tpu_compile, "Chip", lambda _: pytest.fail("It went on to a chip."))
    monkeypatch.setattr("sys.argv", ["tpu_compile.py"])
    with pytest.raises(SystemExit):
        tpu_compile.main()
    assert "make bench-tpu-compile" in capsys.readouterr().err
