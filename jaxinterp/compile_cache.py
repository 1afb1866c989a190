"""Keep compiled code on disk between runs. This imports no JAX, so that `--help` stays quick."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import tempfile
from importlib import metadata
from pathlib import Path


def cache_compiled_code() -> Path | None:
    """Keep compiled code on disk, so that later runs of Python need not compile it again.

    Call this function once, at the top of a script. It applies to everything that JAX compiles in
    the process. The command line calls it by itself, and uses the same folder.

    Returns:
        The folder, as a `Path`. It is `JAX_COMPILATION_CACHE_DIR` if that variable is set, and
        otherwise `jaxinterp/compiled` in the user's cache folder. The result is None if the default
        folder cannot be written, or if the variable is empty.

    Example:
        >>> folder = ji.cache_compiled_code()
        >>> import jax
        >>> str(folder) == jax.config.jax_compilation_cache_dir
        True

    Notes:
        - The user's cache folder is `XDG_CACHE_HOME` if that variable is set. Otherwise it is
          `~/.cache` on Linux, `~/Library/Caches` on macOS and `LOCALAPPDATA` on Windows.
        - You may delete the folder at any time.
        - jaxlib 0.10 prints a long, false error about the processor whenever it reads compiled code
          on a CPU. Under that version, this function turns off the log of JAX's compiler.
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
    least_seconds = os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    if "jax" in sys.modules:  # which read those variables when it was imported
        import jax
        from jax.experimental.compilation_cache import compilation_cache

        jax.config.update("jax_persistent_cache_min_compile_time_secs", float(least_seconds))
        compilation_cache.set_cache_dir(folder)
        compilation_cache.reset_cache()
    if metadata.version("jaxlib").startswith("0.10."):
        _silence_compiler()
    return Path(folder) if folder else None


def _silence_compiler() -> None:
    """Log only what is fatal. Failures still reach Python as exceptions."""
    if "jax" in sys.modules:
        from jaxlib import utils

        utils.absl_set_min_log_level(3)
    else:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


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
    chosen = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    usual = "Library/Caches" if sys.platform == "darwin" else ".cache"
    return Path(chosen or Path.home() / usual, "jaxinterp", "compiled")
