"""Train a small Llama on arithmetic, saving checkpoints in Hugging Face format."""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import optax
import safetensors.numpy
import tokenizers
from jaxtyping import Array, Float, Int
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxinterp.errors import InputError
from jaxinterp.eval.operations import OPERATIONS
from jaxinterp.files.config_errors import check_ranges
from jaxinterp.files.output import prepare_folder, replacing_folder, write_atomic
from jaxinterp.files.owned import TRAIN, check_outputs
from jaxinterp.loading import sources
from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import load_tokenizer, random_network, read_network
from jaxinterp.loading.weights import export
from jaxinterp.nn.network import Network

FORMAT_VERSION = 1
BOS, EOS, UNKNOWN = "<s>", "</s>", "<unk>"
MAX_OPERAND, MAX_RESULT = 2000, 100_000
# EOS always follows the answer, so one prompt in this many is enough to teach it.
EOS_EVERY = 16


@dataclass(frozen=True)
class TrainConfig:
    """Training teaches arithmetic to a small Llama. The defaults made the embedded model.

    With `--model`, training starts from that model, and its sizes replace `layers`, `width`,
    `heads` and `neurons`.
    """

    seed: NonNegativeInt = 0
    """The seed of the first weights, the held-out prompts and the batches."""
    max_operand: Annotated[int, Field(ge=1, le=MAX_OPERAND)] = 99
    """The largest operand."""
    max_result: Annotated[int, Field(le=MAX_RESULT)] = 520
    """The largest result, which must be at least `max_operand`. Each number up to it is a token."""
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of each operator's prompts that is never trained on."""
    layers: PositiveInt = 4
    """The number of layers."""
    width: PositiveInt = 96
    """The width of the residual stream, which must be a multiple of twice `heads`."""
    heads: PositiveInt = 4
    """The number of attention heads in each layer."""
    neurons: PositiveInt = 256
    """The number of MLP neurons in each layer."""
    steps: PositiveInt = 6000
    """The number of updates."""
    batch: PositiveInt = 256
    """The number of prompts in each update."""
    learning_rate: NonNegativeFloat = 2e-3
    """AdamW's highest learning rate. The rate warms up to it, and then decays along a cosine."""
    weight_decay: NonNegativeFloat = 0.3
    """AdamW's weight decay."""
    save: tuple[int, ...] = ()
    """The steps at which to save a checkpoint. The first and the last are always saved."""

    def __post_init__(self) -> None:
        check_ranges(self)
        if self.max_result < self.max_operand:
            raise InputError(f"max_result is {self.max_result}. Give {self.max_operand} or more.")
        if self.width % (2 * self.heads):
            raise InputError(f"width is {self.width}, and must be a multiple of twice the heads.")
        if late := [step for step in self.save if not 0 <= step <= self.steps]:
            raise InputError(f"save has step {late[0]}, outside 0 to {self.steps}. Remove it.")


def vocabulary(config: TrainConfig) -> dict[str, int]:
    """Each number is the token with that id."""
    words = [*map(str, range(config.max_result + 1)), *OPERATIONS, "=", BOS, EOS, UNKNOWN]
    return {word: token for token, word in enumerate(words)}


def split(config: TrainConfig) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Per operator, the training and held-out rows of: BOS, op1, operator, op2, =, result, EOS."""
    ids, rng = vocabulary(config), np.random.default_rng([config.seed, 0])
    grid = np.indices((config.max_operand + 1,) * 2).reshape(2, -1)
    parts = {}
    for symbol, operation in OPERATIONS.items():
        a, b = grid[:, grid[1] > 0] if symbol == "/" else grid
        result = operation(a, b)
        columns = np.broadcast_arrays(ids[BOS], a, ids[symbol], b, ids["="], result, ids[EOS])
        rows = np.stack(columns, 1, dtype=np.int32)[(result >= 0) & (result <= config.max_result)]
        count = np.clip(round(config.held_out * len(rows)), 1, len(rows) - 1)
        held = rng.permutation(len(rows)) < count
        parts[symbol] = rows[~held], rows[held]
    return parts


def train(
    config: TrainConfig,
    out: Path,
    *,
    start: str | None = None,
    report: Callable[[int, dict[str, float]], None] | None = None,
) -> None:
    """Write `step<N>` folders and training.json. `report` gets each one's held-out accuracy."""
    check_outputs(Path(out), TRAIN)
    if taken := sources.folder_steps(prepare_folder(out)):
        raise InputError(f"{out} already holds {taken[0].name}. Move it, or choose another folder.")
    network, model_config = _initial(config, start)
    parts = split(config)
    schedule = optax.warmup_cosine_decay_schedule(
        0, config.learning_rate, config.steps // 50, config.steps
    )
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(schedule, b2=0.98, weight_decay=config.weight_decay, mask=_matrices),
    )

    def update(network: Network, state: Any, rows: Array) -> tuple[Network, Any]:
        changes, state = optimizer.update(jax.grad(_loss)(network, rows), state, network)
        return optax.apply_updates(network, changes), state

    update = jax.jit(update, donate_argnums=(0, 1))
    state = jax.jit(optimizer.init)(network)
    # Each operator is drawn equally often, though multiplication has the fewest prompts.
    pool = np.concatenate([rows for rows, _ in parts.values()])
    sizes = np.array([len(rows) for rows, _ in parts.values()])
    rng = np.random.default_rng([config.seed, 1])
    ids, held_out = vocabulary(config), np.concatenate([held for _, held in parts.values()])
    accuracies: dict[int, dict[str, float]] = {}
    record = {
        "format_version": FORMAT_VERSION,
        "config": dataclasses.asdict(config),
        "started_from": start,
        "held_out_accuracy": accuracies,
        "held_out": {
            symbol: " ".join(f"{a}{symbol}{b}=" for a, b in held[:, [1, 3]])
            for symbol, (_, held) in parts.items()
        },
    }
    for step in range(config.steps + 1):
        if step in (0, config.steps, *config.save):
            _save(network, model_config, ids, out / f"step{step}")
            accuracies[step] = _accuracy(network, held_out, ids)
            write_atomic(out / "training.json", _json(record))
            if report is not None:
                report(step, accuracies[step])
        if step < config.steps:
            operator = rng.integers(len(sizes), size=config.batch)
            chosen = (np.cumsum(sizes) - sizes)[operator] + rng.integers(sizes[operator])
            network, state = update(network, state, pool[chosen])


@jax.jit
def _next_logits(
    network: Network, tokens: Int[Array, "prompt slot"]
) -> Float[Array, "prompt vocab"]:
    return network.unpack()(tokens, last_only=True)[:, 0]


def _loss(network: Network, rows: Int[Array, "prompt 7"]) -> Array:
    def summed(part: Array) -> Array:
        logits = _next_logits(network, part[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, part[:, -1]).sum()

    return (summed(rows[:, :-1]) + summed(rows[::EOS_EVERY])) / len(rows)


def _matrices(network: Network) -> Network:
    return jax.tree.map(lambda weight: weight.ndim == 2, network)


def _initial(config: TrainConfig, start: str | None) -> tuple[Network, dict[str, Any]]:
    """The first weights, and their config.json."""
    ids = vocabulary(config)
    if start is not None:
        files = sources.fetch(sources.open_source(start, None))
        tokenizer = load_tokenizer(files.tokenizer)
        if files.spec.family != "llama" or files.tokenizer is None or tokenizer.get_vocab() != ids:
            raise InputError(
                f"{start} is not a Llama with one token per number to {config.max_result}. Start "
                "from a model that this command made with the same max_result."
            )
        return read_network(files, "float32", None), files.config
    model_config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": len(ids),
        "hidden_size": config.width,
        "intermediate_size": config.neurons,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "max_position_embeddings": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "bos_token_id": ids[BOS],
        "eos_token_id": ids[EOS],
        "dtype": "float16",
    }
    return random_network(make_spec(model_config), seed=config.seed), model_config


def _save(network: Network, config: dict[str, Any], ids: dict[str, int], folder: Path) -> None:
    """Write a checkpoint whole or not at all. `config` is the content of its config.json."""
    with np.errstate(over="ignore"):
        tensors = export(network, np.dtype(np.float16))
    if not all(np.isfinite(tensor).all() for tensor in tensors.values()):
        raise InputError(f"Training diverged before {folder.name}. Lower learning_rate.")
    special = {"bos_token": BOS, "eos_token": EOS, "pad_token": EOS, "unk_token": UNKNOWN}
    files: dict[str, str | bytes] = {
        "config.json": _json(config),
        "model.safetensors": safetensors.numpy.save(tensors, {"format": "pt"}),
        "tokenizer.json": _tokenizer(ids).to_str(),
        "tokenizer_config.json": _json({"tokenizer_class": "PreTrainedTokenizerFast", **special}),
    }
    with replacing_folder(folder) as scratch:
        for name, content in files.items():
            write_atomic(scratch / name, content)


def _accuracy(network: Network, rows: np.ndarray, ids: dict[str, int]) -> dict[str, float]:
    """Give each operator's accuracy on some rows of `split`, with the weights as they are saved."""
    saved = jax.tree.map(lambda w: np.asarray(w).astype(np.float16).astype(w.dtype), network)
    # Batches of one size, the last filled up from the start, so that this compiles once.
    batches = np.resize(rows, (-(-len(rows) // 512), 512, rows.shape[1]))
    answers = np.concatenate([np.asarray(_next_logits(saved, b[:, :5])).argmax(1) for b in batches])
    right = answers[: len(rows)] == rows[:, 5]
    return {symbol: float(right[rows[:, 2] == ids[symbol]].mean()) for symbol in OPERATIONS}


def _tokenizer(ids: dict[str, int]) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token=UNKNOWN))
    pieces = tokenizers.Regex(r"[0-9]+|\S")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "removed", invert=True)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, ids[BOS])]
    )
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens([BOS, EOS, UNKNOWN])
    return tokenizer


def _json(value: object) -> str:
    return json.dumps(value, indent=1) + "\n"
