"""Read matrices that are stored in 8 bits, with a scale for each block of their entries."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.loading.config import Config
from jaxinterp.loading.tensors import FLOATS, FP8, Tensor

SCALES = "_scale_inv"  # ends the name of a matrix's scales, which multiply it
Block = tuple[int, int]  # the rows and columns that share a scale


@dataclass(frozen=True)
class Scaled(Tensor):
    """An 8-bit tensor that reads as its values times their scales."""

    scales: Tensor
    block: Block
    first_row: int = 0  # of the stored matrix, if this is only some of its rows

    def part(self, index: int, rows: range) -> "Scaled":
        scales = self.scales.part(index, range(self.scales.shape[1]))
        return replace(super().part(index, rows), scales=scales, first_row=rows.start)

    def _map(self) -> tuple[mmap.mmap, np.ndarray]:
        mapped, values = super()._map()
        scales = self.scales.read(lambda whole: whole, np.dtype(np.float32))
        if (scales <= 0).any():
            raise InputError(
                f"The scales {self.scales.name} in {self.path} are not all above 0. Get the file "
                "again."
            )
        rows = (self.first_row + np.arange(self.shape[-2])) // self.block[0]
        columns = np.arange(self.shape[-1]) // self.block[1]
        return mapped, values.astype(np.float32) * scales[..., rows, :][..., columns]


def block_of(config: Mapping[str, Any]) -> Block | None:
    """Read the size of a block from a model's config, and refuse any other quantization."""
    settings = Config(Config(config).table("quantization_config"), "The quantization_config")
    if not settings.values:
        return None
    method = settings.values.get("quant_method")
    if method != "fp8":
        raise InputError(
            f"The model has quantized weights of the kind {method!r} (quantization_config in its "
            "config), which are not supported. Use its FP8, 16-bit or 32-bit version."
        )
    wanted = "two sizes, such as [128, 128]"
    block = settings.list_of("weight_block_size", int, wanted)
    if len(block) != 2 or min(block) < 1:
        raise settings.wrong("weight_block_size", wanted)
    return tuple(block)


def with_scales(tensors: dict[str, Tensor], block: Block | None, origin: str) -> dict[str, Tensor]:
    """Join each 8-bit tensor to its scales. Other scales stay, to be refused as unexpected."""
    tensors = dict(tensors)
    for key, tensor in list(tensors.items()):
        if tensor.kind != FP8:
            continue
        scales = tensors.pop(key + SCALES, None)
        if block is None or scales is None or len(tensor.shape) < 2:
            raise InputError(
                f"The weight {tensor.name} of {origin} is in FP8, which needs the scales "
                f"{tensor.name}{SCALES} and a quantization_config. Get the whole model again."
            )
        counts = (-(-size // each) for size, each in zip(tensor.shape[-2:], block, strict=True))
        if scales.shape != (shape := (*tensor.shape[:-2], *counts)) or scales.kind not in FLOATS:
            raise InputError(
                f"The scales {scales.name} of {origin} are {scales.kind} of shape {scales.shape}, "
                f"but blocks of {block} need floats of shape {shape}. Get the whole model again."
            )
        tensors[key] = Scaled(**vars(tensor), scales=scales, block=block)
    return tensors
