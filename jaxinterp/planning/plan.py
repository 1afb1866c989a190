"""A whole run on some hardware: whether it fits, and if it does not, what would."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jax.sharding import AbstractMesh

from jaxinterp.engine import costs, devices
from jaxinterp.engine.devices import Device
from jaxinterp.errors import InputError, size_text
from jaxinterp.loading.networks import Description, abstract_network
from jaxinterp.model.api import Model
from jaxinterp.nn.attaching import Dictionary, attached
from jaxinterp.nn.network import Network
from jaxinterp.nn.sharding import AXES
from jaxinterp.planning import tools
from jaxinterp.planning.tools import StageCost

# What a run would do with a model whose weights are abstract: its stages, by name.
Work = Callable[[Model], dict[str, StageCost]]

RUNTIME_BYTES = 7 * 10**8  # of the host, for Python, JAX, the tokenizer and the compiled code
WEIGHT_SHARE = 0.85  # weights fit a device when they leave it the rest to work in
_LARGER_AXES = (2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Setup:
    """A model, and where and how it would run."""

    name: str
    description: Description
    dtype: str
    device: Device
    host_memory: int
    data: int = 1  # the sizes of the mesh
    model: int = 1
    dictionaries: Sequence[tuple[Dictionary, str]] = ()  # each with the name of its site

    @property
    def network(self) -> Network:
        # Sizes without devices, so that a laptop can plan for a pod.
        sizes = self.data, self.model
        mesh: Any = None if sizes == (1, 1) else AbstractMesh(sizes, AXES)
        spec, published = self.description.spec, self.description.published
        network = abstract_network(spec, self.dtype, mesh, published=published)
        for dictionary, name in self.dictionaries:
            network = attached(network, dictionary, name, self.name)
        return network

    @cached_property
    def weight_bytes(self) -> int:
        """On each device."""
        return costs.weight_bytes(self.network)

    @property
    def holds_weights(self) -> bool:
        return self.weight_bytes <= WEIGHT_SHARE * (self.device.memory or self.host_memory)

    @property
    def mesh_text(self) -> str:
        return f"data={self.data},model={self.model}"

    def spread_over(self, count: int) -> "Setup":
        """On so many devices, with the smallest `model` axis at which the weights fit."""
        sizes = [size for size in range(1, count + 1) if count % size == 0]
        options = [replace(self, data=count // size, model=size) for size in sizes]
        return next((option for option in options if option.holds_weights), options[-1])


@dataclass(frozen=True)
class DryRunPlan:
    setup: Setup
    stages: dict[str, StageCost]  # only the loading, if the weights do not fit

    def device_bytes(self, stage: StageCost) -> int:
        return self.setup.weight_bytes + stage.activation_bytes

    def host_bytes(self, stage: StageCost) -> int:
        """A CPU's memory is the host's."""
        on_cpu = self.device_bytes(stage) if self.setup.device.is_cpu else 0
        return RUNTIME_BYTES + stage.host_bytes + on_cpu

    @property
    def shortfall(self) -> str | None:
        """Why it does not fit, or None if it does."""
        setup, device = self.setup, self.setup.device
        host = f"the host has {size_text(setup.host_memory)}"
        room = (
            host if device.memory is None else f"one {device.name} has {size_text(device.memory)}"
        )
        if not setup.holds_weights:
            return (
                f"In {setup.dtype} the weights take {size_text(setup.weight_bytes)} a device, and "
                f"{room}, of which they may take {WEIGHT_SHARE:.0%}."
            )
        for name, stage in self.stages.items():
            if device.memory is not None and (taken := self.device_bytes(stage)) > device.memory:
                return f"The stage {name!r} takes {size_text(taken)} a device, and {room}."
            if (taken := self.host_bytes(stage)) > setup.host_memory:
                return f"The stage {name!r} takes {size_text(taken)} of the host, and {host}."
        return None

    def require_fit(self, work: Work) -> None:
        if self.shortfall is not None:
            advice = _advice(self.setup, work) or (
                "No dtype or mesh would. Use fewer or shorter prompts, or a machine with more "
                "memory."
            )
            raise InputError(f"The run does not fit. {self.shortfall} {advice}")


def make_plan(setup: Setup, work: Work) -> DryRunPlan:
    """Raises what the run's own checks would, with any dtype or mesh that would pass them."""
    try:
        return _plan(setup, work)
    except InputError as error:
        advice = _advice(setup, work, str(error))
        if advice is None:
            raise
        raise InputError(f"{error} {advice}") from None


def _plan(setup: Setup, work: Work) -> DryRunPlan:
    network = setup.network
    stages = {"load": tools.load(network)}
    if setup.holds_weights:
        with devices.planning_for(setup.device, setup.host_memory):
            stages |= work(Model(network, setup.description.tokenizer, setup.name))
    return DryRunPlan(setup, stages)


def _advice(setup: Setup, work: Work, refusal: str | None = None) -> str | None:
    """The most accurate other dtype that fits, and the smallest other mesh."""

    def first_to_fit(options: Iterator[Setup]) -> Setup | None:
        for option in options:
            try:
                if _plan(option, work).shortfall is None:
                    return option
            except InputError as error:
                if str(error) == refusal and option.dtype == setup.dtype:
                    break  # the mesh has no bearing on it
        return None

    narrower = {"float32": ("mixed", "bfloat16"), "mixed": ("bfloat16",)}.get(setup.dtype, ())
    ways = []
    with warnings.catch_warnings(action="ignore"):  # the first plan gave them
        if found := first_to_fit(replace(setup, dtype=dtype) for dtype in narrower):
            ways.append(f"--dtype {found.dtype}")
        # A mesh of CPU devices has no more memory than one.
        for dtype in () if setup.device.is_cpu else dict.fromkeys([setup.dtype, "mixed"]):
            if dtype != setup.dtype and (ways or dtype not in narrower):
                continue
            if found := first_to_fit(_larger_meshes(replace(setup, dtype=dtype))):
                flag = "" if dtype == setup.dtype else f"--dtype {dtype} "
                ways.append(f"{flag}--mesh {found.mesh_text} ({found.data * found.model} devices)")
    return f"It would fit with {' or with '.join(ways)}." if ways else None


def _larger_meshes(setup: Setup) -> Iterator[Setup]:
    """With a larger `model` axis, on as many devices as before while they are enough."""
    for size in _LARGER_AXES:
        if size > setup.model:
            yield replace(setup, data=max(setup.data * setup.model // size, 1), model=size)
