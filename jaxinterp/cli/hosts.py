"""Joining several processes into one JAX program."""

import os
import re
import socket

import jax

from jaxinterp.compile_cache import uses_own_cache
from jaxinterp.errors import InputError

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_GPU_CHOICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_WAIT_MILLISECONDS = 300_000


def join(
    *, distributed: bool, coordinator: str | None, processes: int | None, process_id: int | None
) -> bool:
    """Connect to the other processes, if any. Returns whether this one writes the files.

    Call it before anything touches a device. `distributed` alone has JAX ask the cluster (a TPU
    pod, SLURM, Open MPI) who takes part. With the other three, nothing is asked or detected.
    """
    flags = {"--coordinator": coordinator, "--processes": processes, "--process-id": process_id}
    missing = [flag for flag, value in flags.items() if value is None]
    if len(missing) == len(flags):
        if distributed:
            _detect()
        return _joined()
    if coordinator is None or processes is None or process_id is None:
        raise InputError(
            f"Give {' and '.join(missing)} too. Or, on a TPU pod or under SLURM, give "
            "--distributed alone."
        )
    address = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", coordinator)
    if address is None or not 0 < int(address[2]) < 2**16:
        raise InputError(f"Cannot read --coordinator {coordinator!r}. Write it like node0:29500.")
    if not 0 <= process_id < processes:
        raise InputError(
            f"--process-id {process_id} is not one of --processes {processes}. Count them from 0."
        )
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, even for processes that share one machine.
        coordinator_bind_address=coordinator if _LOOPBACK.fullmatch(address[1]) else None,
    )
    _share_gpus(processes, process_id)
    return _joined()


def require_one(command: str, advice: str = "Start it on a single host.") -> None:
    """On a TPU pod, JAX spans all hosts without being asked to."""
    if jax.process_count() > 1:
        raise InputError(
            f"`jaxinterp {command}` runs on one host, and JAX spans {jax.process_count()} here. "
            + advice
        )


def _joined() -> bool:
    # Only process 0 writes compiled code. If it later finds some that the other nodes lack, it
    # skips the autotuning that they share, and they wait for it for ever.
    if jax.process_count() > 1 and jax.default_backend() == "gpu" and uses_own_cache():
        jax.config.update("jax_enable_compilation_cache", False)
    return jax.process_index() == 0


def _share_gpus(processes: int, process_id: int) -> None:
    """Give processes that see the same GPUs one each. JAX would give every one of them all."""
    from jax._src.distributed import global_state  # the only way to talk before devices are taken

    client = global_state.client
    assert client is not None
    own = repr([socket.gethostname(), *map(os.environ.get, _GPU_CHOICES)])
    client.key_value_set(f"jaxinterp/gpus/{process_id}", own)
    peers = [
        other
        for other in range(processes)
        if client.blocking_key_value_get(f"jaxinterp/gpus/{other}", _WAIT_MILLISECONDS) == own
    ]
    if len(peers) > 1 and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        for option in ("jax_cuda_visible_devices", "jax_rocm_visible_devices"):
            jax.config.update(option, str(peers.index(process_id)))


def _detect() -> None:
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"--distributed found no TPU pod, SLURM or MPI job ({error}). Give --coordinator, "
            "--processes and --process-id instead."
        ) from None
