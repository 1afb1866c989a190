import json
from pathlib import Path

import numpy as np
import pytest

import jaxinterp as ji
from jaxinterp.circuits import Circuit, EdgeCircuit

FIXTURE = Path(__file__).parents[1] / "fixtures" / "circuit-v1.json"
MIXED = Circuit(
    heads=[(2, 0, "subject"), (0, 1), (1, 2, -1)],
    mlps=[0, 2, (1, -1)],
    neurons={(2, -1): [40, 3, 7], (1, 2): []},
)


def test_format_version_1_opens():
    assert Circuit.load(FIXTURE) == MIXED


@pytest.mark.parametrize("circuit", [MIXED, Circuit(heads=[]), Circuit(neurons={0: []})])
def test_saving_and_loading_gives_the_same_value(circuit, tmp_path):
    circuit.save(tmp_path / "circuit.json")
    assert {Circuit.load(tmp_path / "circuit.json")} == {circuit}


@pytest.mark.parametrize("circuit", [MIXED, EdgeCircuit([("embed", "logits")])])
def test_saving_replaces_only_an_empty_file_or_a_circuit_of_its_kind(circuit, tmp_path):
    path = tmp_path / "results.json"
    path.touch()
    circuit.save(path)
    saved = json.loads(path.read_text())
    path.write_text(json.dumps(saved))
    circuit.save(path)
    assert type(circuit).load(path) == circuit
    for other in ({"my": "notes"}, {"best": saved}, saved | {"version": 10}):
        path.write_text(json.dumps(other))
        with pytest.raises(ji.InputError, match=r"Circuit\.save did not write"):
            circuit.save(path)
        assert json.loads(path.read_text()) == other


def test_order_repeats_and_numpy_types_do_not_matter():
    from_arrays = Circuit(
        heads=np.array([[1, 2], [0, 1], [1, 2]]), neurons={np.int64(0): np.arange(2)}
    )
    assert from_arrays == Circuit(heads=[(0, 1), (1, 2)], neurons={0: [1, 0]})
    assert Circuit(heads=[]) != Circuit(heads=[], mlps=[])


def test_repr_is_its_constructor_and_stays_short():
    assert eval(repr(MIXED)) == MIXED
    assert len(repr(Circuit(neurons={0: range(5000)}))) < 80


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs heads="),
        ({"heads": (9, 9)}, "cannot hold 9"),
        ({"heads": [(0, 1.5)]}, "head 1.5"),
        ({"mlps": [-1]}, "layer -1"),
        ({"mlps": 3}, "not a list"),
        ({"neurons": [(1, 2)]}, "not a list"),
        ({"neurons": [1, 2]}, "Give a dict"),
        ({"neurons": {0: np.array([True, False])}}, "neuron True"),
    ],
)
def test_bad_parts_are_refused(arguments, message):
    with pytest.raises(ji.InputError, match=message):
        Circuit(**arguments)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Cannot read"),
        (FIXTURE.read_text()[:60], "not JSON"),
        ("[]", "not a circuit"),
        (json.dumps(json.loads(FIXTURE.read_text()) | {"version": 2}), "version 2.*Upgrade"),
        ('{"format": "jaxinterp.circuit", "version": 1}', "lacks the key 'heads'"),
    ],
)
def test_bad_files_are_refused(text, message, tmp_path):
    if text is not None:
        (tmp_path / "circuit.json").write_text(text)
    with pytest.raises(ji.InputError, match=message):
        Circuit.load(tmp_path / "circuit.json")
