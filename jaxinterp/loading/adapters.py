"""A LoRA adapter saved by peft, as changes to its base model's tensors.

The merged model computes what peft computes with the adapter attached. So where the base ties its
embeddings and the adapter changes one of them, the merged model has two.
"""

import hashlib
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxinterp.errors import InputError
from jaxinterp.loading.config import Config, read_json
from jaxinterp.loading.families import FAMILIES, VISION
from jaxinterp.loading.pickles import read_tensors
from jaxinterp.loading.tensors import FLOATS, Tensor
from jaxinterp.nn.spec import Spec

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# Settings that make an adapter more than a low-rank sum, when set to anything true. peft switches
# each new variant on by a `use_...` or `..._config` key, so unknown keys of that form count too.
VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!(eva|runtime)_config$).*_config|lora_bias|layer_replication"
    r"|alora_invocation_tokens|target_parameters|trainable_token_indices"
)
# The other ways to start training, such as PiSSA, also change the base model's weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:(?P<linear>[AB])\.weight|embedding_(?P<lookup>[AB]))")
# With added tokens, peft saves a module of `modules_to_save` three times. `X.weight` is the trained
# one, which it loads. These are the same again, and the untrained one.
SPARE = re.compile(r"\.(?:modules_to_save|original_module)(?=\.\w+$)")
MERGE_IT = "Merge it with peft's merge_and_unload(), save the result, and load that."


@dataclass(frozen=True)
class Merged:
    """A stored matrix plus `scale * b @ a`, or plus its transpose."""

    name: str
    shape: tuple[int, ...]
    base: Tensor
    a: Tensor  # [rank, in]
    b: Tensor  # [out, rank]
    scale: float
    inputs_first: bool  # the base is [in, out], as embeddings and GPT-2's matrices are

    def factors(self, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Two thin matrices whose product is the change to the matrix as it is stored."""
        a, b = (factor.read(lambda whole: whole, dtype) for factor in (self.a, self.b))
        b *= self.scale
        return (a.T, b.T) if self.inputs_first else (b, a)

    def digest(self) -> str:
        parts = self.base.digest(), self.a.digest(), self.b.digest(), self.scale
        return hashlib.sha1(repr(parts).encode(), usedforsecurity=False).hexdigest()


class AdapterSettings:
    """An adapter_config.json, which is refused unless it describes plain LoRA."""

    def __init__(self, path: Path, origin: str) -> None:
        self.origin = origin
        self.config = config = Config(read_json(path), f"{CONFIG_FILE} of {origin}")
        if (kind := config.text("peft_type")) != "LORA":
            raise InputError(
                f"{origin} holds an adapter of the kind {kind}, and only LORA is supported. "
                f"{MERGE_IT}"
            )
        variants = [key for key, value in config.values.items() if value and VARIANT.fullmatch(key)]
        if config.values.get("init_lora_weights", True) not in PLAIN_STARTS:
            variants.insert(0, "init_lora_weights")
        if variants:
            raise InputError(
                f"The adapter in {origin} has {variants[0]} = {config.values[variants[0]]!r:.80}, "
                f"a variant of LoRA that is not supported. {MERGE_IT}"
            )

    def rank(self, module: str) -> int:
        return self._for_module(module, "r", "rank_pattern").count("r", 8)

    def scale(self, module: str) -> float:
        alpha = self._for_module(module, "lora_alpha", "alpha_pattern").number("lora_alpha", 8)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)

    def copies(self, module: str) -> bool:
        """Whether peft trained a copy of the module, which then shares no weight with another."""
        copied = self.config.list_of("modules_to_save", str, "a list of names")
        return module.endswith(tuple(copied))

    def _for_module(self, module: str, key: str, patterns: str) -> Config:
        """The config, with `key` taken from the first pattern that matches the module's name."""
        for pattern, value in self.config.table(patterns).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return Config({key: value}, self.config.label)
            except re.error:
                raise self.config.wrong(patterns, "keyed by regular expressions") from None
        return self.config


class Adapter:
    """The tensors of an adapter, under the keys of the base model's tensors that they change."""

    def __init__(self, settings: AdapterSettings, path: Path, base: Spec) -> None:
        self.settings, self.base, self.family = settings, base, FAMILIES[base.family]
        self.replacements: dict[str, Tensor] = {}  # these replace the base's
        self.factors: dict[str, dict[str, Tensor]] = {}  # each holds "A" and "B"
        tensors = read_tensors(path)
        if not tensors:
            raise self._refusal("has no weights")
        names = {tensor.name for tensor in tensors}
        for tensor in tensors:
            if SPARE.search(tensor.name) and SPARE.sub("", tensor.name) in names:
                continue
            if VISION.match(self.family.key(f"{_module(tensor)}.")):  # text never passes there
                continue
            if tensor.kind not in FLOATS:
                raise self._refusal(f"has the weight {tensor.name} of type {tensor.kind}")
            if factor := FACTOR.fullmatch(tensor.name):
                key = self.family.key(f"{_module(tensor)}.weight")
                self.factors.setdefault(key, {})[factor["linear"] or factor["lookup"]] = tensor
            else:
                leaf = tensor.name.rpartition(".")[2]
                self.replacements[self.family.key(f"{_module(tensor)}.{leaf}")] = tensor

    @property
    def spec(self) -> Spec:
        """The merged model's spec. Training may have added tokens, or untied the embeddings."""
        embed, unembed = self.family.embedding_keys
        changed = self.replacements.keys() | self.factors.keys()
        spec = replace(self.base, tied=self.base.tied and not changed & {embed, unembed})
        if embed in self.replacements and len(self.replacements[embed].shape) == 2:
            spec = replace(spec, vocab=self.replacements[embed].shape[0])
        return spec

    def apply(self, base: Mapping[str, Tensor]) -> dict[str, Tensor | Merged]:
        """The merged model's tensors. No value is read."""
        tensors = dict(base)
        embed, unembed = self.family.embedding_keys
        if self.base.tied and not self.spec.tied:
            tensors[embed] = tensors[unembed] = self._shared_embedding(base[embed])
        for key, tensor in self.replacements.items():
            if key not in tensors:
                raise self._refusal(f"has the weight {tensor.name}, which the model lacks")
            tensors[key] = tensor
        merged = {key: self._merge(key, tensors.get(key)) for key in self.factors}
        return {**tensors, **merged}

    def _shared_embedding(self, original: Tensor) -> Tensor:
        """The one matrix of a tied model, which an adapter may have saved under either name."""
        for key in self.family.embedding_keys:
            saved = self.replacements.get(key)
            if saved is not None and not self.settings.copies(_module(saved)):
                return saved
        return original

    def _merge(self, key: str, base: Tensor | None) -> Merged:
        pair = self.factors[key]
        module = _module(next(iter(pair.values())))
        if base is None or len(base.shape) != 2:
            raise self._refusal(f"changes {module}, which is not a matrix of the model")
        if len(pair) < 2:
            raise self._refusal(f"has only one of lora_A and lora_B for {module}")
        # As in peft, the kind of layer decides this, whatever `fan_in_fan_out` says.
        if key.startswith(f"{self.family.layers}."):
            inputs_first = not self.family.transposed
        else:
            inputs_first = key != self.family.embedding_keys[1]
        inputs, outputs = base.shape if inputs_first else base.shape[::-1]
        rank = self.settings.rank(module)
        for tensor, shape in ((pair["A"], (rank, inputs)), (pair["B"], (outputs, rank))):
            if tensor.shape != shape:
                raise self._refusal(
                    f"has {tensor.name} of the shape {tensor.shape}, where the model and a rank "
                    f"of {rank} imply {shape}"
                )
        scale = self.settings.scale(module)
        return Merged(base.name, base.shape, base, pair["A"], pair["B"], scale, inputs_first)

    def _refusal(self, fault: str) -> InputError:
        return InputError(
            f"The adapter in {self.settings.origin} {fault}. Check that its files are whole, and "
            "that it was trained on this model as a causal language model."
        )


def _module(tensor: Tensor) -> str:
    """The module that an adapter's tensor belongs to, as the base model names it."""
    factor = FACTOR.fullmatch(tensor.name)
    module = factor["module"] if factor else tensor.name.rpartition(".")[0]
    return module.removeprefix("base_model.model.").removesuffix(".base_layer")
