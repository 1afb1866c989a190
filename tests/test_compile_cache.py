import compile_cache
from jax._src.compilation_cache import compress_executable

ENTRY = compress_executable(bytes(range(256)) * 8)


def entries(folder):
    return sorted(path.name for path in folder.glob("*-cache"))


def test_entries_that_were_cut_short_are_deleted_in_every_run(tmp_path):
    (tmp_path / "whole-cache").write_bytes(ENTRY)
    for damaged in (ENTRY[:-9], b""):
        (tmp_path / "damaged-cache").write_bytes(damaged)
        compile_cache.tidy(tmp_path)
        assert entries(tmp_path) == ["whole-cache"]


def test_a_cache_that_has_grown_too_large_is_emptied(tmp_path, monkeypatch):
    monkeypatch.setattr(compile_cache, "MOST_BYTES", len(ENTRY))
    for name, kept in (("first-cache", ["first-cache"]), ("second-cache", [])):
        (tmp_path / name).write_bytes(ENTRY)
        compile_cache.tidy(tmp_path)
        assert entries(tmp_path) == kept
