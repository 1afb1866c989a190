"""Hashes that tell whether two runs, in any process, are the same experiment.

Users' stores hold them, so no value's hash may change. `covered.py` says what they cover of ours.
"""

import dataclasses
import dis
import enum
import functools
import hashlib
import sys
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxinterp.interventions.arrays import is_named, sizes
from jaxinterp.nn.attention import AttentionSettings
from jaxinterp.nn.network import Network
from jaxinterp.nn.spec import Spec
from jaxinterp.storage.covered import covered, hashed_name, home, later_fields, module_name

# Code from these is known by its name, so that an upgrade does not orphan a store.
_LIBRARIES = sys.stdlib_module_names | {
    *("jaxinterp", "jax", "jaxlib", "jaxtyping", "flax", "optax", "penzai", "ml_dtypes"),
    *("numpy", "scipy", "pandas", "xarray", "transformers", "tokenizers"),
}
_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes, range)
_checksums: dict[int, int] = {}  # by the id of a living array
PORTABLE_WEIGHTS = "portable_weights"  # a key of manifests


def digest(value: object) -> str:
    """A hash of a value's content, with no address, file name or line number in it.

    A function's content is its code, defaults and closure, and the globals that it reads.
    """
    return _hash(value)[:20]


def weights_digest(network: Network) -> str:
    """A hash of the architecture, the precision and every weight, the same on any mesh."""
    leaves = jax.tree.leaves((network.outer, network.blocks))
    weights = [(x.shape, x.dtype.name, _checksum(x)) for x in leaves]
    return digest([network.spec, weights, *later_fields(network).items()])


def weights_identity(network: Network) -> dict[str, str]:
    """What a manifest says of a model. Either hash is enough to know it again."""
    portable = dataclasses.replace(network, spec=portable_spec(network.spec))
    return {"weights": weights_digest(network), PORTABLE_WEIGHTS: weights_digest(portable)}


def portable_spec(spec: Spec) -> Spec:
    """With rotary frequencies in float32, since their last bit depends on the processor."""
    layers = []
    for mixer in spec.mixers:
        if isinstance(mixer, AttentionSettings) and (rope := mixer.rope) is not None:
            rounded = np.array(rope.frequencies, np.float32).tolist()
            rope = dataclasses.replace(rope, frequencies=tuple(rounded))
            mixer = dataclasses.replace(mixer, rope=rope)
        layers.append(mixer)
    return dataclasses.replace(spec, mixers=tuple(layers))


def _checksum(array: jax.Array) -> int:
    if not isinstance(array, jax.Array):  # NumPy arrays can change, so theirs is not kept
        return int(_reduce(array))
    if id(array) not in _checksums:
        _checksums[id(array)] = int(_reduce(array))
        weakref.finalize(array, _checksums.pop, id(array), None)
    return _checksums[id(array)]


@jax.jit
def _reduce(array: jax.Array) -> jax.Array:
    """Integer sums do not depend on their order, so every sharding gives the same one."""
    array = array.astype(jnp.uint8) if array.dtype == bool else array
    bits = jax.lax.bitcast_convert_type(array, jnp.dtype(f"uint{8 * array.dtype.itemsize}"))
    if bits.dtype.itemsize == 8:
        bits ^= bits >> 32
    mixed, stride = bits.astype(jnp.uint32), 0x9E3779B1
    for axis in reversed(range(array.ndim)):
        mixed += jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis) * np.uint32(stride)
        stride = stride * array.shape[axis] % 2**32
    # MurmurHash3's finalizer. In a linear sum, two flipped signs would cancel.
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        mixed = (mixed ^ (mixed >> shift)) * np.uint32(factor)
    return jnp.sum(mixed ^ (mixed >> 16), dtype=jnp.uint32)


def _hash(value: Any, enclosing: tuple[int, ...] = ()) -> str:
    """Hash a value. `enclosing` has the ids of the values that hold it, outermost first."""
    if type(value) in _ATOMS:
        return _sha(f"{type(value).__name__} {value!r}".encode())
    if id(value) in enclosing:
        return _sha(f"cycle {enclosing.index(id(value))}".encode())
    enclosing = (*enclosing, id(value))
    kind, *parts = _parts(value, enclosing)
    hashes = map(functools.partial(_hash, enclosing=enclosing), parts)
    return _sha(" ".join([kind, *hashes]).encode())


def _parts(value: Any, enclosing: tuple[int, ...]) -> list[Any]:
    """A word for the kind of value, then what it is made of."""
    if isinstance(value, types.ModuleType):
        return ["module", module_name(value)]
    if is_named(value):
        axes = sorted(sizes(value), key=str)
        return ["named", axes, value.untag(*axes).unwrap()]
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _array_parts(value)
    if type(value) in (list, tuple):
        return ["sequence", *value]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(_hash(item, enclosing) for item in value)]
    if isinstance(value, Mapping) and _in_library(type(value)):
        return ["mapping", *value.items()]
    if isinstance(value, Network):
        return ["network", weights_digest(value)]
    if isinstance(value, enum.Enum):
        return ["enum", type(value).__name__, value.name, value.value]
    if isinstance(value, np.dtype):
        return ["dtype", value.name]
    if isinstance(value, types.CodeType):
        code = (value.co_code, value.co_exceptiontable, value.co_consts, value.co_names)
        return ["code", *code, value.co_argcount, value.co_kwonlyargcount]
    if isinstance(value, property):
        return ["property", value.fget]
    if isinstance(value, functools.cached_property):
        return ["property", value.func]
    return _callable_parts(value) or _object_parts(value)


def _array_parts(array: Any) -> list[Any]:
    if isinstance(array, jax.Array):
        if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
            return ["key", jax.random.key_data(array)]
        if not array.is_fully_addressable and not array.is_fully_replicated:
            from jax.experimental import multihost_utils

            array = multihost_utils.process_allgather(array, tiled=True)
    data = np.asarray(array)
    content = data.tolist() if data.dtype.hasobject else _sha(data.tobytes())
    return ["array", data.shape, data.dtype.name, content]


def _callable_parts(value: Any) -> list[Any] | None:
    if isinstance(value, functools.partial):
        return ["partial", value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return ["method", value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return ["static", value.__func__]
    if name := _library_name(value):
        return ["library", name]
    if isinstance(value, type):
        members = {
            name: member
            for name, member in vars(value).items()
            if not name.startswith("__") or isinstance(member, types.FunctionType)
        }
        return ["class", value.__name__, value.__bases__, members]
    if isinstance(value, types.FunctionType):
        return _function_parts(value)
    if callable(value) and _in_library(type(value)):
        for attribute in ("__wrapped__", "fun"):  # jax.jit, functools.cache, jax.custom_jvp
            if (inner := getattr(value, attribute, None)) is not None:
                return ["wrapped", inner]
    return None


def _function_parts(function: types.FunctionType) -> list[Any]:
    code, closure = function.__code__, []
    for cell in function.__closure__ or ():
        try:
            closure.append(cell.cell_contents)
        except ValueError:  # not assigned yet
            closure.append(...)
    defaults = [function.__defaults__, function.__kwdefaults__]
    # Not `__module__`, which functools.wraps copies from the wrapped function.
    module, name = str(function.__globals__.get("__name__")), code.co_qualname
    if module.partition(".")[0] in _LIBRARIES:
        return ["library closure", home(module, name), name, defaults, closure]
    names = {name for inner in _codes(code) for name in inner.co_names}
    loaded = {
        step.argval
        for inner in _codes(code)
        for step in dis.get_instructions(inner)
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
    }
    read = [function.__globals__[name] for name in sorted(loaded & function.__globals__.keys())]
    if "-packages" in code.co_filename:  # other libraries keep caches in their globals
        read = [value for value in read if isinstance(value, (*_ATOMS, types.FunctionType))]
    values = [_members(value, names) for value in (*closure, *read)]
    return ["function", code, defaults, values, vars(function)]


def _members(value: Any, names: set[str]) -> Any:
    """A user's own module stands for those of its members that the code names."""
    if not isinstance(value, types.ModuleType) or value.__name__.partition(".")[0] in _LIBRARIES:
        return value
    members = vars(value)
    return {name: _members(members[name], names - {name}) for name in sorted(names & set(members))}


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def _object_parts(value: Any) -> list[Any]:
    kind = type(value)
    if _in_library(kind) and isinstance(getattr(value, "network", None), Network):
        return ["model", value.network]
    if _in_library(kind) and hasattr(value, "get_vocab"):  # its other state changes with use
        return ["tokenizer", _sha(repr(sorted(value.get_vocab().items())).encode())]
    if _in_library(kind) and dataclasses.is_dataclass(kind):
        return ["dataclass", hashed_name(value), covered(value)]
    try:
        recipe = value.__reduce_ex__(2)
    except Exception:  # locks, open files and the like hold no settings
        return ["opaque", kind, getattr(value, "__dict__", None)]
    if isinstance(recipe, str):
        return ["global", recipe]
    parts = [list(part) if isinstance(part, Iterator) else part for part in recipe]
    if len(parts) > 2 and type(parts[2]) is dict:  # the object's attributes
        parts[2] = covered(value, parts[2])
    return ["object", kind, *parts]


def _in_library(value: Any) -> bool:
    return str(getattr(value, "__module__", None)).partition(".")[0] in _LIBRARIES


def _library_name(value: Any) -> str | None:
    """The name of a library's class or function, unless it was made at run time."""
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    if not isinstance(name, str) or not _in_library(value):
        return None
    found = sys.modules.get(value.__module__)
    for part in name.split("."):
        found = getattr(found, part, None)
    # Built-in classes such as the one of functions are in no module's namespace.
    built_in = isinstance(value, type) and not value.__flags__ & (1 << 9)  # not a heap type
    return f"{home(value.__module__, name)}.{name}" if found is value or built_in else None


def _sha(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
