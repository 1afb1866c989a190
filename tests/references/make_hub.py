"""Record what transformers computes on real models, for the tests marked `hub`.

Needs torch (the `peers` extra): `python tests/references/make_hub.py`. To stay small, it keeps the
log-probabilities of each position's 32 likeliest tokens and of 96 others.
"""

from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ("openai-community/gpt2", "EleutherAI/pythia-160m", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = "When Mary and John went to the store, John gave a drink to Mary. 12+34=46"

if __name__ == "__main__":
    folder = Path(__file__).parent / "hub"
    folder.mkdir(exist_ok=True)
    for name in MODELS:
        tokens = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        with torch.no_grad():
            log_probs = model(tokens).logits[0].log_softmax(-1).numpy()
        others = np.random.default_rng(0).integers(0, log_probs.shape[1], (len(log_probs), 96))
        columns = np.concatenate([np.argsort(-log_probs)[:, :32], others], 1).astype(np.int32)
        np.savez_compressed(
            folder / f"{name.split('/')[1]}.npz",
            text=TEXT,
            tokens=tokens[0],
            columns=columns,
            log_probs=np.take_along_axis(log_probs, columns, 1),
        )
