"""`make bench-accelerator`, at a tiny shape."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxinterp.engine.devices import Device, planning_for
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import abstract_network

pytestmark = pytest.mark.slow


def run(script, *arguments, **variables):
    command = [sys.executable, script("run").__file__, *arguments]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment, check=False)


def test_it_checks_and_times_every_dtype(script):
    done = run(script, "--tiny", "--layers", "4", "--seconds", "3600")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("agrees with plain passes") == 3
    lines = [line.split(" | ") for line in done.stdout.splitlines() if "| jaxinterp" in line]
    assert all(float(line[3].replace(",", "")) > 0 and float(line[4]) > 0 for line in lines)
    errors = {line[1]: float(line[-1].strip("% |")) for line in lines}
    assert errors["float32"] < errors["mixed"] < 2 < errors["bfloat16"]


def test_without_an_accelerator_it_says_what_to_install(script):
    done = run(script, "--dtypes", "mixed")
    assert done.returncode == 1 and "sees no GPU or TPU" in done.stdout


def test_a_wrong_sweep_fails_the_check_whatever_noise_it_reports(script):
    plain = [[1.0, -2.0]]
    wrong = script("rows").Row("jaxinterp", "mixed", noise=1.0, fast=[[1.2, -2.0]], plain=plain)
    agrees, verdict = script("run").check(wrong)
    assert not agrees and "DIFFERS" in verdict


@pytest.mark.parametrize(
    ("code", "seconds", "remark"),
    [("import time; time.sleep(60)", 0.1, "Stopped"), ("raise SystemExit(1)", 60, "Failed")],
)
def test_a_process_that_hangs_or_fails_costs_only_its_row(script, tmp_path, code, seconds, remark):
    rows, runner = script("rows"), script("run")
    order = rows.Order(str(tmp_path / "row"), True, None)
    command = [sys.executable, "-c", code]
    row, ended_well = runner.fill(rows.Row("jaxinterp", "mixed"), command, order, seconds)
    assert not ended_well and row.remark.startswith(remark)
    assert runner.table([row]).endswith("| jaxinterp | mixed | - | - | - | - | - | - |")


def test_a_16_gb_chip_takes_mixed_and_not_float32(script):
    spec, lay_out = make_spec(script("workload").workload().config), script("sweep_row").lay_out
    with planning_for(Device("v5e", int(15.75 * 2**30))):
        assert lay_out(spec, "mixed").mesh is None and lay_out(spec, "float32") is None


def test_weights_that_do_not_fit_on_one_chip_go_over_a_mesh(script):
    code = """
import jax, sweep_row as row
spec = row.make_spec(row.workload().config)
with row.devices.planning_for(row.devices.Device("v5e", int(15.75 * 2**30))):
    meshes = [row.lay_out(spec, dtype).mesh for dtype in ("mixed", "float32")]
tiny = row.abstract_network(row.make_spec(row.workload(True).config), "mixed", meshes[0])
up = row.with_random_weights(tiny).network.blocks[0]["up"]
print([mesh.shape["model"] for mesh in meshes], up.addressable_shards[0].data.shape)
"""
    folder = os.path.dirname(script("run").__file__)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=folder, env=environment)
    assert said.decode().strip() == "[2, 4] (64, 48)"


def test_every_dtype_has_the_same_random_weights(script):
    spec = make_spec(script("workload").workload(tiny=True, layers=1).config)
    draw = script("sweep_row").with_random_weights
    mixed, float32 = (draw(abstract_network(spec, dtype)) for dtype in ("mixed", "float32"))
    for narrow, wide in zip(jax.tree.leaves(mixed), jax.tree.leaves(float32), strict=True):
        np.testing.assert_array_equal(narrow.astype("float32"), wide)
    block = float32.network.blocks[0]
    assert block["up"].std() == pytest.approx(0.02, rel=0.05)
    assert not np.array_equal(block["up"], block["gate"])
