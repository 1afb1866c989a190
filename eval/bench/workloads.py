"""The sweeps that are timed. Prompts are token ids, so no contestant needs a tokenizer."""

import itertools
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

GPT2 = "openai-community/gpt2"
PYTHIA = "EleutherAI/pythia-160m"
SMOLLM = "HuggingFaceTB/SmolLM2-360M"
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# No such model downloads everywhere, so these have about 300 million random weights. jaxinterp
# draws them and saves them under RANDOM_MODELS, from where the peers read the same ones.
RANDOM_MODELS = Path("runs/bench-models")
_SHARED = {"vocab_size": 32_000, "tie_word_embeddings": True, "num_key_value_heads": 4}
CONFIGS = {
    "hybrid": _SHARED
    | {"model_type": "qwen3_5_text", "num_hidden_layers": 12, "hidden_size": 1024}
    | {"intermediate_size": 3584, "num_attention_heads": 16, "head_dim": 128}
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "mixture": _SHARED
    | {"model_type": "qwen3_moe", "num_hidden_layers": 8, "hidden_size": 768}
    | {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 224}
    | {"num_attention_heads": 12, "norm_topk_prob": True},
}


@dataclass(frozen=True)
class Workload:
    """Patch `site` from `source` into `base`, once for each layer and each of `indices`.

    With no source, the site is zeroed.
    """

    model: str
    site: str
    axis: str  # what `indices` count: head, position, neuron or expert
    layers: tuple[int, ...]
    indices: tuple[int, ...]
    base: list[list[int]]
    source: list[list[int]] | None
    metric: str  # logit_diff or indirect_effect
    answers: list[int]
    others: list[int]  # the distractors, or the source's answers
    # The peers that run it, and how many indices of each layer they are timed on by default.
    samples: dict[str, int]

    @property
    def cells(self) -> int:
        return len(self.layers) * len(self.indices)

    def sample(self, count: int) -> list[list[int]]:
        """For each layer, `count` evenly spread indices, moved on by one from layer to layer."""
        total = len(self.indices)
        spread = np.arange(min(count, total)) * total // min(count, total)
        return [
            [self.indices[i] for i in np.sort((spread + row) % total)]
            for row in range(len(self.layers))
        ]


def _name_swaps(site: str, axis: str, count: int) -> Workload:
    """'When A and B went to the store, B gave a drink to', with the second B swapped in `base`."""
    # " Mary", " John", " Tom", " James", " Dan", " Sid", " Martin", " Amy", and eight more.
    first = [5335, 4186, 6035, 5780, 11735, 16693, 14862, 10490]
    second = [1757, 3700, 15686, 14235, 3362, 2940, 5811, 3271]

    def prompts(givers: list[int]) -> list[list[int]]:
        return [
            [2215, a, 290, b, 1816, 284, 262, 3650, 11, giver, 2921, 257, 4144, 284]
            for a, b, giver in zip(first, second, givers, strict=True)
        ]

    return Workload(
        GPT2,
        site,
        axis,
        layers=tuple(range(12)),
        indices=tuple(range(count)),
        base=prompts(first),
        source=prompts(second),
        metric="logit_diff",
        answers=first,
        others=second,
        samples={"transformer-lens": 1, "nnsight": 2},
    )


def _sums(metric: str, tuned_sample: int) -> Workload:
    """'<|endoftext|>3+4=', patched from a sum with another result."""
    zero, plus, equals = 17, 12, 30
    base = list(itertools.product(range(4), range(1, 5)))
    source = [(b + 1, a + 1) for a, b in base]
    return Workload(
        PYTHIA,
        "mlp_post",
        "neuron",
        layers=tuple(range(6, 12)),
        indices=tuple(range(256)),
        base=[[0, zero + a, plus, zero + b, equals] for a, b in base],
        source=[[0, zero + a, plus, zero + b, equals] for a, b in source],
        metric=metric,
        answers=[zero + a + b for a, b in base],
        others=[zero + a + b for a, b in source],
        samples={"transformer-lens": 2, "pytorch": tuned_sample, "nnsight": 4},
    )


def _long_prompts() -> Workload:
    """Two unrelated prompts of 128 random tokens, each with a source that differs in the last 8."""
    rng = np.random.default_rng(0)
    base = rng.integers(100, 20_000, (2, 128))
    source = np.concatenate([base[:, :-8], rng.integers(100, 20_000, (2, 8))], axis=1)
    return Workload(
        SMOLLM,
        "z",
        "head",
        layers=(4, 16, 27),
        indices=tuple(range(15)),
        base=base.tolist(),
        source=source.tolist(),
        metric="logit_diff",
        answers=source[:, -2].tolist(),
        others=base[:, -2].tolist(),
        samples={"transformer-lens": 1},
    )


def _sixteen_tokens(model: str, site: str, axis: str, count: int) -> Workload:
    """Four unrelated random prompts. For heads, each has a source that differs in the last 6."""
    rng = np.random.default_rng(0)
    base = rng.integers(100, 20_000, (4, 16))
    source = np.concatenate([base[:, :-6], rng.integers(100, 20_000, (4, 6))], axis=1)
    return Workload(
        model,
        site,
        axis,
        layers=tuple(range(CONFIGS[model]["num_hidden_layers"])),
        indices=tuple(range(count)),
        base=base.tolist(),
        source=source.tolist() if axis == "head" else None,
        metric="logit_diff",
        answers=source[:, -2].tolist(),
        others=base[:, -2].tolist(),
        samples={"transformers": count // 4},
    )


WORKLOADS = {
    "heads": _name_swaps("z", "head", 12),
    "residual": _name_swaps("resid_pre", "position", 14),
    "neurons": _sums("logit_diff", 128),
    "neurons-effect": _sums("indirect_effect", 64),
    "long": _long_prompts(),
    "hybrid-heads": _sixteen_tokens("hybrid", "z", "head", 16),
    "experts": _sixteen_tokens("mixture", "expert_out", "expert", 64),
}


@dataclass(frozen=True)
class Generation:
    """Greedy decoding of a fixed number of tokens."""

    model: str
    prompts: list[list[int]]
    tokens: int


def generation(quick: bool) -> Generation:
    prompts = np.random.default_rng(0).integers(100, 20_000, (2 if quick else 32, 16))
    return Generation(GPT2, prompts.tolist(), 2 if quick else 32)


@dataclass(frozen=True)
class Replies:
    """Zeroing each head of a chat model, and grading its greedy replies."""

    model: str
    questions: dict[str, str]  # with their answers
    tokens: int
    layers: range
    heads: range

    @property
    def conversations(self) -> list[list[dict[str, str]]]:
        return [[{"role": "user", "content": question}] for question in self.questions]

    @property
    def sample(self) -> list[tuple[int, int]]:
        """The heads on which a loop is timed. They are spread over the layers."""
        return [(layer, layer % len(self.heads)) for layer in self.layers[::3]]

    def scaled(self, seconds: float) -> float:
        return seconds * len(self.layers) * len(self.heads) / len(self.sample)


def replies(quick: bool) -> Replies:
    """The unedited model answers these questions within the limit."""
    questions = {
        "How many legs does a dog have?": "4",
        "How many hours are in a day?": "24",
        "What is 9 - 5? Give only the answer.": "4",
        "Tom has 3 apples and buys 4 more. How many has he now? Answer briefly.": "7",
    }
    sizes = (2, range(29, 30), range(2)) if quick else (32, range(30), range(9))
    return Replies(CHAT, questions, *sizes)


def workload(name: str, quick: bool) -> Workload:
    """With `quick`, a few cells of it: enough to see that everything runs and agrees."""
    whole = WORKLOADS[name]
    return replace(whole, layers=whole.layers[-2:], indices=whole.indices[-3:]) if quick else whole
