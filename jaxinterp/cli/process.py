"""Settings of the whole process, which the command line may change and the library may not."""

import contextlib
import ctypes
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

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


def cache_compiled_code() -> Path | None:
    """Keep compiled code on disk for the next run. Returns the folder, or None if there is none.

    JAX reads these variables when it is imported, so call this first.
    """
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    if folder is None:
        try:
            folder = str(_own_cache())
            os.makedirs(folder, mode=0o700, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, RuntimeError):
            return None
        os.environ["JAX_COMPILATION_CACHE_DIR"] = folder
    # A run is many short compiles, each under JAX's default threshold of a second.
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    return Path(folder) if folder else None


def heal_cache(warning: str) -> str:
    """If JAX warns of a cache entry, delete it where the cache is ours. Gives the text to show.

    JAX never replaces an entry, so one that a failed write cut short would be damaged for ever.
    """
    entry = re.match(r"Error \w+ persistent compilation cache entry for '([\w.-]+)'", warning)
    if entry is None:
        return warning
    if uses_own_cache():
        with contextlib.suppress(OSError):
            for file in _own_cache().glob(f"{entry[1]}-*"):
                file.unlink()
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return f"{warning}\nNo result is affected. If it recurs, empty the compile cache {folder}."


def uses_own_cache() -> bool:
    """Whether compiled code goes to the folder that `cache_compiled_code` chose by itself."""
    folder = os.environ.get("JAX_COMPILATION_CACHE_DIR")
    return folder is not None and folder == str(_own_cache())


def _own_cache() -> Path:
    return _user_cache() / "jaxinterp" / "compiled"


def _user_cache() -> Path:
    chosen = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    if chosen:
        return Path(chosen)
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")
