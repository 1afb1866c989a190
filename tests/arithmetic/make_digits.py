"""Trains `digits/`: a two-layer Llama that adds numbers below 25, written digit by digit.

    python tests/arithmetic/make_digits.py

A prompt is `<b>12+7 = 19`. It sees three quarters of the problems, so that some answers are wrong.
`hybrid_digits/` is trained alike, with a delta layer in place of the first attention layer.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
import tokenizers

from jaxinterp.loading.families import make_spec
from jaxinterp.loading.networks import random_network
from jaxinterp.loading.weights import export

WORDS = [*"0123456789+-*/= ", "<b>", "</s>", "<unk>"]
CONFIG = {
    "model_type": "llama",
    "vocab_size": len(WORDS),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 32,
    "tie_word_embeddings": False,
}
HYBRID = CONFIG | {
    "model_type": "qwen3_5_text",
    "layer_types": ["linear_attention", "full_attention"],
    "num_key_value_heads": 2,
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 8,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 4,
}
SAVED = (0, 200, 300, 500)


def make_tokenizer():
    ids = {word: token for token, word in enumerate(WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    pieces = tokenizers.Regex(r"<b>|.")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(pieces, "isolated")
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


def loss(network, tokens, scored):
    logits = network.unpack()(tokens)
    errors = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    return errors.mean(where=scored[:, 1:])


def save(network, config, tokenizer, folder):
    folder.mkdir(parents=True, exist_ok=True)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer.to_str())
    (folder / "tokenizer_config.json").write_text(json.dumps(special | {"unk_token": "<unk>"}))
    safetensors.numpy.save_file(export(network, np.dtype(np.float16)), folder / "model.safetensors")


def train(config, folder, saved):
    """Train a model of some config, and save it in `folder` at each of the steps `saved`."""
    tokenizer, rng = make_tokenizer(), np.random.default_rng(0)
    problems = rng.permutation([(a, b) for a in range(25) for b in range(25)])[:470]
    tokens = np.full((len(problems), 12), WORDS.index("</s>"))
    scored = np.zeros(tokens.shape, bool)
    for row, (a, b) in enumerate(problems):
        ids = tokenizer.encode(f"<b>{a}+{b} = {a + b}").ids
        tokens[row, : len(ids)] = ids
        scored[row, len(ids) - len(str(a + b)) : len(ids) + 1] = True
    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(optax.warmup_cosine_decay_schedule(0, 1e-2, 30, 600), b2=0.95),
    )

    @jax.jit
    def update(network, state, rows):
        slopes = jax.grad(loss)(network, jnp.asarray(tokens)[rows], jnp.asarray(scored)[rows])
        changes, state = optimizer.update(slopes, state, network)
        return optax.apply_updates(network, changes), state

    network = random_network(make_spec(config), seed=0)
    state = optimizer.init(network)
    for step in range(saved[-1] + 1):
        if step in saved:
            save(network, config, tokenizer, folder / f"step{step}")
        network, state = update(network, state, rng.integers(len(tokens), size=128))


if __name__ == "__main__":
    train(CONFIG, Path(__file__).parent / "digits", SAVED)
    train(HYBRID, Path(__file__).parent / "hybrid_digits", saved=[300])
