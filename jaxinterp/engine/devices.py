"""Describe the device that work is planned for: this machine's, or in a dry run another."""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import jax


@dataclass(frozen=True)
class Device:
    name: str
    memory: int | None  # the bytes that JAX may allocate; None for a CPU, which uses the host's

    @property
    def is_cpu(self) -> bool:
        return self.memory is None

    @property
    def is_gpu(self) -> bool:
        return not self.is_cpu and not self.name.startswith("TPU")

    @property
    def working_bytes(self) -> int:
        """How large a stage's temporaries should be: more gains nothing, and on a CPU it loses."""
        return 96 * 10**6 if self.is_cpu else 2 * 10**9

    @property
    def weight_read_tokens(self) -> int:
        """Reading a layer's weights takes as long as computing this many tokens."""
        return 64 if self.is_cpu else 512

    @property
    def spare_flops(self) -> float:
        """The work that may go on padding to spare a compilation: a few tenths of a second."""
        return 5e10 if self.is_cpu else 5e13


# On a GPU, JAX's pool is three quarters of the card's memory, here 80 GiB.
KNOWN = {
    "h100": Device("H100", 63_700_000_000),
    "a100": Device("A100", 63_700_000_000),
    "v5e": Device("TPU v5e", 16 * 10**9),
    "v6e": Device("TPU v6e", 32 * 10**9),
}

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_LIMIT_FILES = {"": "memory.max", "memory": "memory.limit_in_bytes"}  # versions 2 and 1

_planned: contextvars.ContextVar[Device | None] = contextvars.ContextVar("device", default=None)
_planned_host: contextvars.ContextVar[int | None] = contextvars.ContextVar("host", default=None)


def current() -> Device:
    if (planned := _planned.get()) is not None:
        return planned
    device = jax.local_devices()[0]
    return Device(device.device_kind, (device.memory_stats() or {}).get("bytes_limit"))


@contextlib.contextmanager
def planning_for(device: Device, host_memory: int | None = None) -> Iterator[None]:
    """Have every budget and plan made for this device, on a host with so many bytes."""
    tokens = _planned.set(device), _planned_host.set(host_memory)
    try:
        yield
    finally:
        _planned.reset(tokens[0])
        _planned_host.reset(tokens[1])


def host_bytes() -> int:
    """The memory that this process may use: the host's, or its container's or job's limit."""
    if (planned := _planned_host.get()) is not None:
        return planned
    if not hasattr(os, "sysconf"):
        return 16 * 10**9
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    # SLURM counts in MiB, and 0 means no limit. Not every cluster puts its jobs in control groups.
    per_node, per_cpu, cpus = (
        int(os.environ.get(f"SLURM_{name}") or 0)
        for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE")
    )
    return min(physical, 2**20 * (per_node or per_cpu * cpus) or physical, *_group_limits())


def _group_limits() -> Iterator[int]:
    """The memory limits of this process's Linux control groups and of all that contain them."""
    for line in OWN_GROUPS.read_text().splitlines() if OWN_GROUPS.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in _LIMIT_FILES:
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                # A container sees only the root, and a group with no limit holds "max".
                with contextlib.suppress(OSError, ValueError):
                    limit = GROUPS / controllers / folder / _LIMIT_FILES[controllers]
                    yield int(limit.read_text())
