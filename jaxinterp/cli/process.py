"""Tune the process's allocator, which the command line may do and the library may not."""

import ctypes
import platform

_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8


def keep_freed_memory() -> bool:
    """Have glibc reuse freed blocks, sparing XLA's temporaries their page faults.

    Call it before any thread starts. Returns whether the allocator took the settings.
    """
    if platform.libc_ver()[0] != "glibc":
        return False
    mallopt = ctypes.CDLL(None).mallopt
    # Other threads' arenas map any block over 64 MB afresh whatever the settings, so keep one.
    settings = ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, 2**31 - 1), (_M_ARENA_MAX, 1))
    return all(mallopt(name, value) == 1 for name, value in settings)
