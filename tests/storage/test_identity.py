"""Today's hashes against those that the first release gave, and the lists that keep them so."""

import dataclasses
import importlib
import json
import pkgutil
import platform
import sys
import types

import pytest
import tiny
from fixtures import released

import jaxinterp as ji
from jaxinterp.interventions.prompts import Batch
from jaxinterp.storage import covered
from jaxinterp.storage.identity import PORTABLE_WEIGHTS, digest, weights_digest

THEN = json.loads((released.HERE / "hashes-v1.json").read_text())
# With AVX-512, NumPy rounds one of this model's rotary frequencies the other way. The first release
# gave this hash there.
THEN_WITH_AVX512 = THEN["values"] | {"spec of qwen3": "a88c5570111e7e8c4263"}
# Classes that are no dataclasses show their fields only on an instance.
INSTANCES = [ji.Prompts(["a"])]


def our_classes():
    for found in pkgutil.walk_packages(ji.__path__, "jaxinterp."):
        if not found.name.endswith("__main__"):
            for value in vars(importlib.import_module(found.name)).values():
                if isinstance(value, type) and value.__module__ == found.name:
                    yield value


def test_public_names_keep_their_hashes():
    assert {name: digest(released.public(name)) for name in THEN["names"]} == THEN["names"]


def test_values_keep_their_hashes():
    found = {label: digest(value) for label, value in released.values().items()}
    assert found in (THEN["values"], THEN_WITH_AVX512)


def test_sweeps_keep_their_manifests(tmp_path):
    manifests = released.manifests(tmp_path)
    for manifest in manifests.values():
        del manifest[PORTABLE_WEIGHTS]  # a later key, which a store need not have
    assert manifests == THEN["manifests"]


def test_a_users_function_keeps_its_hash():
    version = ".".join(platform.python_version_tuple()[:2])
    if version not in THEN["function"]:
        pytest.skip("Bytecode differs between versions of Python, and so does its hash.")
    assert digest(released.user_function()) == THEN["function"][version]


def test_every_field_of_a_listed_class_is_listed():
    """If this fails, add the new field to jaxinterp/storage/covered.py, as its first lines say."""
    classes = [(type(value), vars(value)) for value in INSTANCES]
    for kind in filter(dataclasses.is_dataclass, our_classes()):
        classes.append((kind, {field.name: field for field in dataclasses.fields(kind)}))
    seen = []
    for kind, fields in classes:
        if entry := covered.coverage(kind, fields):
            seen.append(entry)
            listed = {*entry.first.split(), *entry.added, *entry.ignored.split()}
            defaults = {name for name in listed if hasattr(kind, name)}
            assert set(fields) | defaults == listed, kind
    assert [entry.name for entry in covered.CLASSES if entry not in seen] == []


def test_every_public_dataclass_is_listed():
    modules = [ji, *(m for n in ji.__all__ if isinstance(m := getattr(ji, n), types.ModuleType))]
    for kind in (getattr(module, name) for module in modules for name in module.__all__):
        if dataclasses.is_dataclass(kind) and covered.is_ours(kind.__module__):
            assert covered.coverage(kind, {f.name: f for f in dataclasses.fields(kind)}), kind


def with_field(value, name, default):
    """`value` as a later release might have it: moved, and with one more field."""
    kind = dataclasses.make_dataclass(
        type(value).__name__, [(name, object, default)], bases=(type(value),), frozen=True
    )
    kind.__module__ = "jaxinterp.elsewhere"
    return kind(**covered.attributes(value))


@pytest.mark.parametrize(
    "make",
    [
        lambda: tiny.load("llama").spec,
        lambda: ji.zero(ji.at("z")),
        lambda: ji.at("z"),
        lambda: Batch.of([[1, 2]]),
    ],
)
def test_a_later_field_counts_only_away_from_its_default(make):
    later = with_field(make(), "cap", 1.0)
    assert digest(later) == digest(make())
    hashes = {digest(dataclasses.replace(later, cap=cap)) for cap in (1.0, 2.0, None)}
    assert len(hashes) == 3


def test_a_listed_value_outlives_a_change_of_the_default(monkeypatch):
    entry = covered.Coverage("Rope", "frequencies gain interleaved", {"cap": 0}, ignored="note")
    monkeypatch.setattr(covered, "CLASSES", (entry,))
    rope = tiny.load("llama").spec.mixers[0].rope
    later = with_field(with_field(rope, "cap", 30), "note", "")
    assert digest(later) != digest(rope)
    assert digest(dataclasses.replace(later, cap=0, note="any")) == digest(rope)


def test_a_later_attribute_of_prompts_counts():
    prompts = ji.Prompts(["a"])
    before = digest(prompts)
    prompts.weights = None
    assert digest(prompts) == before
    prompts.weights = [2]
    assert digest(prompts) != before


@pytest.mark.parametrize("name", ["ji.zero", "ji.Prompts", "ji.lens.neurons", "ji.metrics.kl"])
def test_moving_a_public_name_keeps_its_hash(name, monkeypatch):
    value, moved = released.public(name), types.ModuleType("jaxinterp.elsewhere")
    setattr(moved, value.__name__, value)
    monkeypatch.setitem(sys.modules, moved.__name__, moved)
    monkeypatch.setattr(value, "__module__", moved.__name__)
    assert digest(value) == THEN["names"][name]


def test_mixed_is_told_from_float32():
    plain, mixed = (ji.load(tiny.folder("llama"), dtype=dtype) for dtype in ("float32", "mixed"))
    assert weights_digest(plain.network) != weights_digest(mixed.network)
    assert digest(plain) != digest(mixed)
