"""Recording a corpus to disk, against the plain forward pass."""

import errno
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import tiny
import xarray as xr
from plain import Plain

import jaxinterp as ji
from jaxinterp.engine import streaming, token_rows
from jaxinterp.storage.token_files import TokenFile

RNG = np.random.default_rng(0)
TEXTS = [RNG.integers(3, 100, length).tolist() for length in (9, 1, 14, 4, 12, 7, 2, 10, 11)]
WHERE = ji.at("resid_post", layer=0)


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(streaming, "MOST_TEXTS", 4)
    monkeypatch.setattr(token_rows, "PIECE_BYTES", 10 * 32 * 4)


def record(store, texts=TEXTS, where=WHERE, *edits, model=None, truncate=8):
    model = model or tiny.load("llama")
    return model.record(iter(texts), where, *edits, store=store, truncate=truncate)


def expected(texts=TEXTS):
    plain = Plain(tiny.load("llama"))
    return np.concatenate([plain.cache(text[:8])["resid_post", 0] for text in texts])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_rows_are_the_plain_passes_and_are_read_only_when_asked_for(tmp_path, monkeypatch):
    reads, read = [], TokenFile.read
    monkeypatch.setattr(TokenFile, "read", lambda f, rows: reads.append(len(rows)) or read(f, rows))
    values = record(tmp_path)
    assert values.dims == ("token", "embed") and values.layer == 0 and values.attrs["complete"]
    assert max(reads, default=0) <= 1
    rows = [40, 3, 3, 17]
    np.testing.assert_allclose(values.isel(token=rows), expected()[rows], atol=1e-5)
    assert max(reads) <= 4
    np.testing.assert_allclose(values[::-3, [5, 2]], expected()[::-3, [5, 2]], atol=1e-5)
    np.testing.assert_allclose(values[-1, 4], expected()[-1, 4], atol=1e-5)
    np.testing.assert_allclose(values, expected(), atol=1e-5)
    tokens = [(n, at, str(id_)) for n, text in enumerate(TEXTS) for at, id_ in enumerate(text[:8])]
    labels = values.prompt.values, values.position.values, values.text.values
    assert list(zip(*labels, strict=True)) == tokens
    xr.testing.assert_identical(ji.open_recording(tmp_path), values)


def test_a_full_disk_loses_nothing_and_only_the_rest_is_run(tmp_path, monkeypatch):
    write, calls = TokenFile.write, []

    def failing(file, first, values):
        write(file, first, values + (first > 20))  # wrong rows, which must never be read
        if first > 20:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space.*is safe"):
        patch.setattr(TokenFile, "write", failing)
        record(tmp_path)
    with pytest.warns(UserWarning, match="unfinished, and holds the first 4 texts"):
        np.testing.assert_allclose(ji.open_recording(tmp_path), expected(TEXTS[:4]), atol=1e-5)
    monkeypatch.setattr(TokenFile, "write", lambda *a: calls.append(a[1]) or write(*a))
    monkeypatch.setattr(streaming, "MOST_TEXTS", 3)
    np.testing.assert_allclose(record(tmp_path), expected(), atol=1e-5)
    assert min(calls) == 21


def test_another_experiment_is_refused_and_the_store_is_unchanged(tmp_path):
    record(tmp_path)
    before = contents(tmp_path)
    others = [
        ("weights", lambda: record(tmp_path, model=tiny.load("qwen2"))),
        ("selection", lambda: record(tmp_path, TEXTS, ji.at("resid_post", layer=1))),
        ("edits", lambda: record(tmp_path, TEXTS, WHERE, ji.scale(WHERE, 2.0))),
        ("other texts", lambda: record(tmp_path, [*TEXTS[:-1], [5]])),
        ("other texts", lambda: record(tmp_path, TEXTS[:-1])),
        ("truncate", lambda: record(tmp_path, truncate=7)),
        ("fewer texts", lambda: record(tmp_path, [*TEXTS, [5]])),
        ("no tokens", lambda: record(tmp_path, [])),
    ]
    for message, call in others:
        with pytest.raises(ji.InputError, match=message):
            call()
    record(tmp_path)
    assert contents(tmp_path) == before


def test_damage_other_files_and_a_later_format_are_named(tmp_path):
    values, file = record(tmp_path), tmp_path / "site0.rows"
    data = file.read_bytes()
    file.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])
    with pytest.raises(ji.InputError, match="token 53 fails its checksum"):
        values.load()
    TokenFile(file, "<f4", (32,)).write(0, expected() * 2)
    with pytest.raises(ji.InputError, match="no longer gives"):
        record(tmp_path)
    file.write_bytes(data[:-1])
    with pytest.raises(ji.InputError, match="fewer than the 54 tokens"):
        record(tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 2}))
    with pytest.raises(ji.InputError, match="format version 2"):
        ji.open_recording(tmp_path)
    manifest.unlink()
    with pytest.raises(ji.InputError, match="holds other files"):
        record(tmp_path)


def test_what_would_depend_on_the_batches_is_refused(tmp_path):
    by_prompt = ji.named(np.zeros(4, int), "prompt")
    for message, where, *edits in [
        ("key_position", ji.at("pattern")),
        ("'prompt' axis", ji.at("z", position=by_prompt)),
        ("'prompt' axis", WHERE, ji.add(WHERE, by_prompt)),
        ("4 source prompts", WHERE, ji.patch(WHERE, TEXTS[:4])),
        ("all prompts at once", WHERE, ji.apply(WHERE, lambda x: x)),
    ]:
        with pytest.raises(ji.InputError, match=message):
            record(tmp_path, TEXTS, where, *edits)
    with pytest.raises(ji.InputError, match="Give store="):
        tiny.load("llama").record(TEXTS, WHERE, truncate=8)
    assert not contents(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "dtype"), [("llama", "mixed"), ("qwen3_5_text", "float32")])
def test_edits_features_and_pairs_give_what_one_batch_gives(tmp_path, family, dtype):
    model = ji.load(tiny.folder(family), dtype=dtype)
    model = model.attach(tiny.dictionary(model))
    where = ji.at("z", heads=[(2, 1), (0, 3)], position=-1) | (
        ji.at("features", layer=1) & ~ji.at("features", position=0)
    )
    edits = [
        ji.noise(ji.at("embed"), 0.1),
        ji.patch(ji.at("mlp_out", layer=0, position=-1), [[5, 6, 7]]),
        ji.mean(ji.at("attn_out", layer=1, position=-1), TEXTS[:2]),
    ]
    whole = model.record(TEXTS, where, *edits, labelled=True)
    for _ in range(2):  # the second call checks the store, and reads it
        stored = record(tmp_path, TEXTS, where, *edits, model=model, truncate=False)
    for site, values in stored.items():
        assert values.sizes["token"] == sum(max(len(text) - 1, 1) for text in TEXTS)
        rows = values.prompt.values
        columns = values.position.values + np.array([14 - len(text) for text in TEXTS])[rows]
        every = whole[site].transpose("prompt", "position", ..., missing_dims="ignore").values
        if site == "z":
            is_last = columns == 13
            assert np.isnan(values.values[~is_last]).all()
            np.testing.assert_allclose(values[is_last], every, atol=1e-4)
        else:
            np.testing.assert_allclose(values, every[rows, columns], atol=1e-4)


KILLED = """
import os, signal, sys
import jaxinterp as ji
from jaxinterp.engine import streaming

def texts():
    yield from ["12+34=", "", "7*", "50-8=", "1+1="]
    os.kill(os.getpid(), signal.SIGKILL)

streaming.MOST_TEXTS = 2
ji.load("embedded").record(texts(), ji.at("embed"), bos=False, store=sys.argv[1])
"""


@pytest.mark.slow
def test_a_killed_recording_of_text_resumes_in_another_process(tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path], env=os.environ, check=False)
    assert killed.returncode == -9
    with pytest.warns(UserWarning, match="first 4 texts"):
        ji.open_recording(tmp_path)
    model, texts = ji.load("embedded"), ["12+34=", "", "7*", "50-8=", "1+1=", "9+9="]
    values = model.record(texts, ji.at("embed"), bos=False, store=tmp_path)
    assert ["".join(values.text.values[values.prompt == n]) for n in range(6)] == texts
    np.testing.assert_allclose(values, Plain(model).outer["embed"][values.token_id.values])
