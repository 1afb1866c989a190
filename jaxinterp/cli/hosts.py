"""Joining several processes into one JAX program."""

import re

from jaxinterp.errors import InputError

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")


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
        return _detect() if distributed else True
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
    import jax

    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, even for processes that share one machine.
        coordinator_bind_address=coordinator if _LOOPBACK.fullmatch(address[1]) else None,
    )
    return jax.process_index() == 0


def _detect() -> bool:
    import jax

    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise InputError(
            f"--distributed found no TPU pod, SLURM or MPI job ({error}). Give --coordinator, "
            "--processes and --process-id instead."
        ) from None
    return jax.process_index() == 0
