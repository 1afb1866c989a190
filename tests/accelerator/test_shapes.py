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


def test_the_tpu_compiler_is_not_started_without_its_variables(script, monkeypatch, capsys):
    tpu_compile = script("tpu_compile")
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY", raising=False)
    monkeypatch.setattr(tpu_compile, "Chip", lambda _: pytest.fail("It went on to a chip."))
    monkeypatch.setattr("sys.argv", ["tpu_compile.py"])
    with pytest.raises(SystemExit):
        tpu_compile.main()
    assert "make bench-tpu-compile" in capsys.readouterr().err
