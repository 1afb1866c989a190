"""Every tool shares its prompts out over a mesh, and survives running out of memory."""

import contextlib
import pickle
import sys

import jobs
import numpy as np
import pytest
import scale_jobs
import tiny

import jaxinterp as ji


@pytest.fixture(scope="module")
def out_of_memory(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("limits the address space as Linux does")
    folder = tmp_path_factory.mktemp("memory")
    assert jobs.wait(jobs.start(scale_jobs.real_out_of_memory, folder)) == [0]
    error = pickle.loads((folder / "error").read_bytes())
    assert type(error) is ValueError and "RESOURCE_EXHAUSTED" in str(error)
    return error


@pytest.fixture(scope="module")
def on_eight_devices(tmp_path_factory):
    """Each tool's values, and the FLOPs of one of the devices."""
    folder = tmp_path_factory.mktemp("devices")
    assert jobs.wait(jobs.start(scale_jobs.on_eight_devices, folder, devices=8)) == [0]
    return pickle.loads((folder / "results").read_bytes())


def failing_above(prompts, error):
    """As a device would whose memory holds fewer than so many prompts in the larger steps."""

    def check(function, arguments, options):
        if function.__name__ in ("run_stage", "_unembed") and len(arguments[1]) >= prompts:
            raise error

    return check


@pytest.mark.slow
@pytest.mark.parametrize("tool", scale_jobs.TOOLS)
def test_one_device_that_runs_out_of_memory_agrees_with_eight_that_share_the_work(
    tool, out_of_memory, on_eight_devices
):
    with contextlib.ExitStack() as stack:
        check = None
        if tool in scale_jobs.RETRIED:
            check = failing_above(100, out_of_memory)
            stack.enter_context(pytest.warns(UserWarning, match="Out of memory"))
        values, flops = scale_jobs.flops_per_device(tool, tiny.load("llama"), check)
    shared_values, shared_flops = on_eight_devices[tool]
    np.testing.assert_allclose(values, shared_values, atol=1e-4, rtol=1e-4)
    assert shared_flops / flops <= 0.25  # an even share is 13 of 100


@pytest.mark.slow
def test_a_step_that_can_shrink_no_further_is_explained(out_of_memory):
    with (
        scale_jobs.watching(failing_above(1, out_of_memory)),
        pytest.raises(ji.InputError, match="ran out of memory on the smallest step"),
    ):
        scale_jobs.TOOLS["measure under a function"](tiny.load("llama"))
