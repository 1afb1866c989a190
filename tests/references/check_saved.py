"""Check that transformers computes our logits from what `model.save` writes.

Needs torch (the `peers` extra): `python tests/references/check_saved.py`. Where torch is in an
environment of its own, run `check_saved.py write FOLDER` in ours and `check_saved.py read FOLDER`
in that one.
"""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

TINY = Path(__file__).parent / "tiny"
TEXT = "When Mary and John went to the store, John gave a drink to"
WEIGHTS = ("W_Q", "W_K", "W_V", "W_O", "W_in", "W_out")


def write(out):
    import jaxinterp as ji

    rng = np.random.default_rng(0)

    def edited(model, name, layer=None):
        w = model.weight(name, layer)
        noise = 0.01 * rng.standard_normal(tuple(w.named_shape.values()), np.float32)
        return model.with_weight(name, w + ji.named(noise, *w.named_shape), layer)

    def save(model, name, tokens):
        model.save(out / name)
        logits = model.run(tokens).unwrap("prompt", "position", "vocab")
        np.savez(out / f"{name}.npz", tokens=tokens, logits=logits)

    for folder in sorted(TINY.iterdir()):
        model = ji.load(folder, dtype="mixed")
        model = edited(edited(model, "W_E"), "W_U")
        for name, layer in itertools.product(WEIGHTS, range(model.spec.layers)):
            model = edited(model, name, layer)
        save(model, folder.name, np.load(folder / "reference.npz")["tokens"])
    model = edited(ji.load("openai-community/gpt2"), "W_K", 5)
    save(model, "real-gpt2", model.tokenize(TEXT))


def read(out):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for file in sorted(out.glob("*.npz")):
        ours, folder = np.load(file), file.with_suffix("")
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
        assert not any(report.values()), report
        with torch.no_grad():
            logits = model.double()(torch.from_numpy(ours["tokens"])).logits.numpy()
        print(f"{folder.name}: largest logit error {np.abs(logits - ours['logits']).max():.1e}")
        if (folder / "tokenizer.json").exists():
            tokens = AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
            assert tokens == ours["tokens"][0].tolist()


if __name__ == "__main__":
    if sys.argv[1:]:
        {"write": write, "read": read}[sys.argv[1]](Path(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch))
            read(Path(scratch))
