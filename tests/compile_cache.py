"""Keeps the tests' folder of compiled code small and free of damaged entries."""

MOST_BYTES = 500 * 10**6  # all the tests write about a fifth of this


def tidy(folder):
    """Empty a folder that has grown too large, and delete entries that JAX cannot read.

    JAX never replaces an entry, so one that a killed run cut short would warn in every later run.
    Each entry is read only once, in the first run after it was written.
    """
    folder.mkdir(exist_ok=True)
    stamp = folder / "last-checked"
    last_checked = stamp.stat().st_mtime if stamp.exists() else 0
    entries = {path: path.stat() for path in folder.glob("*-cache")}
    too_large = sum(status.st_size for status in entries.values()) > MOST_BYTES
    for path, status in entries.items():
        if too_large or (status.st_mtime >= last_checked and _is_damaged(path)):
            path.unlink(missing_ok=True)
    stamp.touch()


def _is_damaged(path):
    from jax._src.compilation_cache import decompress_executable

    try:
        return not decompress_executable(path.read_bytes())
    except Exception:  # its type depends on which compression library JAX found
        return True
