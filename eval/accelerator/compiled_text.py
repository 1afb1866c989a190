"""Read the text that XLA compiles for a device that is not here. The GPU and TPU tools share it."""

import re
import socket
from collections.abc import Iterator
from typing import NamedTuple

ENTRY = "ENTRY"
_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)*)", re.M)
_INSTRUCTION = re.compile(r"%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")


class Instruction(NamedTuple):
    """One line of compiled text: `%name = shape code(arguments)attributes`."""

    name: str
    shape: str
    code: str
    arguments: str
    attributes: str

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.-]+)", self.arguments)

    def callee(self, role: str) -> str:
        """Name the computation that is this instruction's "body", "condition" or "calls"."""
        return re.findall(rf"{role}=%([\w.-]+)", self.attributes)[0]


Computation = dict[str, Instruction]
Module = dict[str, Computation]


def has_network() -> bool:
    """Say whether any interface but the loopback exists, which is not so under `unshare -n`."""
    return any(name != "lo" for _, name in socket.if_nameindex())


def parse(text: str) -> Module:
    """Split compiled text into its computations and their instructions, both by name."""
    return {
        ENTRY if entry else name: {
            fields[0]: Instruction(*fields) for fields in _INSTRUCTION.findall(body)
        }
        for entry, name, body in _COMPUTATION.findall(text)
    }


def executed(
    module: Module, name: str = ENTRY, times: int = 1
) -> Iterator[tuple[Computation, Instruction, int]]:
    """List each instruction with its computation and how often it runs, going into loops."""
    for instruction in module[name].values():
        if instruction.code == "while":
            trips = _trips(module, instruction)
            yield from executed(module, instruction.callee("body"), times * trips)
        else:
            yield module[name], instruction, times


def _trips(module: Module, loop: Instruction) -> int:
    """Take the count that a GPU's compiler notes, or else the one constant in the condition."""
    if noted := re.search(r'known_trip_count":\{"n":"(\d+)', loop.attributes):
        return int(noted[1])
    condition = module[loop.callee("condition")].values()
    (limit,) = (each.arguments for each in condition if each.code == "constant")
    return int(limit)
