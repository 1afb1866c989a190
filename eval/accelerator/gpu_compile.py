"""Compile the Llama-3-8B neuron sweep for an H100, with no GPU: `make bench-gpu-compile`.

That target sets XLA's variables and takes the network away. Kernels, operand types and memory are
the compiler's. Times are a roofline, not timings: a kernel takes the longer of its matmul FLOPs and
its bytes, at the rates below, plus a launch.
"""

import argparse
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from compiled_text import Computation, Instruction, Module, executed, has_network, parse
from executables import READOUT, STAGE, trace_sweep
from jax.experimental import topologies
from jax.sharding import SingleDeviceSharding
from workload import workload

from jaxinterp.engine.devices import KNOWN

VARIABLES = "JAX_PLATFORMS", "XLA_FLAGS"
H100 = """
platform_name: "CUDA"  device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 85000000000  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# Reachable rates, about 0.75 and 0.9 of the data sheet's. They are assumptions.
FLOPS_A_SECOND = {"bf16": 750e12, "tf32": 370e12, "f32": 50e12}
BYTES_A_SECOND, LAUNCH_SECONDS = 3.0e12, 3e-6
FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}
PARTIAL = {"slice", "dynamic-slice", "gather"}  # they read no more than they write


class Kernel(NamedTuple):
    instruction: Instruction
    times: int
    unit: str  # what its matmul runs on, or "" if it has none
    flops: int
    moved_bytes: int

    @property
    def seconds(self) -> float:
        busy = self.flops / FLOPS_A_SECOND[self.unit] if self.unit else 0
        return self.times * (max(busy, self.moved_bytes / BYTES_A_SECOND) + LAUNCH_SECONDS)

    def __str__(self) -> str:
        shape = " ".join(f"{kind}{sizes}" for kind, sizes in arrays(self.instruction.shape))
        return (
            f"{self.times:3} x {self.instruction.name:36} {self.unit:4} "
            f"{self.flops / 1e9:8.1f} GFLOP {self.moved_bytes / 1e6:7.1f} MB "
            f"{self.seconds * 1e6:7.0f} us  {shape}"
        )


def arrays(shape: str) -> list[tuple[str, list[int]]]:
    """List a shape's element types and sizes, less cuBLAS's workspace, the only array of s8."""
    return [
        (kind, [int(size) for size in sizes.split(",") if size])
        for kind, sizes in re.findall(r"(\w+)\[([\d,]*)\]", shape)
        if kind != "s8"
    ]


def n_bytes(shape: str) -> int:
    bits = (
        (8 if kind == "pred" else int(re.sub(r"\D", "", kind))) * math.prod(sizes)
        for kind, sizes in arrays(shape)
    )
    return sum(bits) // 8


def bytes_read(fusion: Computation, array: Instruction) -> int:
    """Count how much of an array its users in a fusion read."""
    parts = [
        bytes_read(fusion, user)
        if user.code == "bitcast"
        else n_bytes(user.shape if user.code in PARTIAL else array.shape)
        for user in fusion.values()
        if array.name in user.operands
    ]
    return min(sum(parts), n_bytes(array.shape)) if parts else n_bytes(array.shape)


def matmul(computation: Computation, instruction: Instruction) -> tuple[str, int]:
    """Give the unit that an instruction's matmul runs on, and its FLOPs."""
    attributes = instruction.attributes
    summed = re.search(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)', attributes)
    if summed is None:
        return "", 0
    kind, left = arrays(computation[instruction.operands[0]].shape)[0]
    unit = "tf32" if kind == "f32" and "highest" not in attributes.lower() else kind
    depth = math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed[1]))
    return unit, 2 * depth * math.prod(arrays(instruction.shape)[0][1])


def kernels(module: Module) -> Iterator[Kernel]:
    for computation, instruction, times in executed(module):
        moved = n_bytes(instruction.shape)
        if instruction.code == "fusion":
            fusion = module[instruction.callee("calls")]
            *_, root = parts = fusion.values()
            moved += sum(bytes_read(fusion, each) for each in parts if each.code == "parameter")
            if root.code == "dynamic-update-slice":  # in place
                moved += n_bytes(fusion[root.operands[1]].shape) - 2 * n_bytes(instruction.shape)
            unit, flops = max((matmul(fusion, each) for each in parts), key=lambda pair: pair[1])
            yield Kernel(instruction, times, unit, flops, moved)
        elif instruction.code not in FREE:
            moved += sum(n_bytes(computation[each].shape) for each in instruction.operands)
            yield Kernel(instruction, times, *matmul(computation, instruction), moved)


def h100() -> SingleDeviceSharding:
    topology = topologies.get_topology_desc("h100", "cuda", target_config=H100, topology="1x1x1")
    return SingleDeviceSharding(topology.devices[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--dtype", default="mixed")
    parser.add_argument("--kernels", action="store_true", help="list every kernel")
    parser.add_argument("--save", type=Path, help="a folder for the compiled text")
    options = parser.parse_args()
    if has_network() or not all(name in os.environ for name in VARIABLES):
        parser.error("XLA needs its variables set and no network. Use `make bench-gpu-compile`.")
    sharding, sweep = h100(), trace_sweep(workload(), options.dtype, KNOWN["h100"])
    planned = sweep.planned_bytes / 1e6
    print(f"{sweep.prompts} prompts x {sweep.slots} slots, {planned:.0f} MB planned")
    seconds, flops = defaultdict[str, float](float), defaultdict[str, int](int)
    for number, (executable, calls) in enumerate(sweep.calls.most_common()):
        if executable.name not in (STAGE, READOUT):
            continue
        compiled = executable.traced(sharding).lower().compile()
        text = compiled.as_text()
        if options.save:
            options.save.mkdir(parents=True, exist_ok=True)
            (options.save / f"{number}-{executable.name}.hlo").write_text(text, encoding="utf-8")
        launched = list(kernels(parse(text)))
        for kernel in launched:
            seconds[kernel.unit or "other"] += calls * kernel.seconds
            flops[kernel.unit or "other"] += calls * kernel.times * kernel.flops
        print(
            f"{number} {executable.name}: {calls} calls, {sum(k.times for k in launched)} kernels, "
            f"{sum(k.times * k.flops for k in launched) / 1e9:.0f} GFLOP, "
            f"{sum(k.times * k.moved_bytes for k in launched) / 1e6:.0f} MB moved, "
            f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB of temporaries, "
            f"{sum(k.seconds for k in launched) * 1e3:.2f} ms",
            flush=True,
        )
        if options.kernels and calls > 100:
            print(*(f"    {kernel}" for kernel in launched), sep="\n")
    for unit in sorted(seconds, key=seconds.__getitem__, reverse=True):
        print(f"{unit:6} {flops[unit] / 1e15:8.2f} PFLOP {seconds[unit]:7.1f} s")
    total, bare = sum(seconds.values()), sum(flops.values()) / FLOPS_A_SECOND["bf16"]
    print(f"{total:.0f} s for {sweep.prompts} prompts; bare bfloat16 matmuls {bare:.0f} s")


if __name__ == "__main__":
    main()
