"""What the paper found in the model that is studied.

The figures are those of its Tables 2 and 3 and its Appendices G and I. Lists are for + - * /.
"""

from collections.abc import Mapping
from pathlib import PurePath

from jaxinterp.arithmetic.claims import Claim

CITATION = (
    'Nikankin, Reusch, Mueller and Belinkov, "Arithmetic Without Algorithms: Language Models Solve '
    'Math With a Bag of Heuristics" (ICLR 2025)'
)
_MAIN = "Llama3-8B"
_FINAL = (None, "main", "step143000")  # the revisions that the paper's figures are for
_NO_NUMBER = {
    "few_heads": "a sparse subset",
    "neuron_faithfulness": "a sparse subset",
    "knockout": "a larger loss",
}
# By the last part of the model's id or folder, in lower case: its name, accuracy and probe.
_OTHERS = {
    "meta-llama-3-70b": ("Llama3-70B", "0.97, 0.99, 0.99, 0.73", "from layer 39 of 80"),
    "pythia-6.9b": ("Pythia-6.9B", "0.30, 0.04, 0.27, 0.75", "from layer 14 of 32"),
    "gpt-j-6b": ("GPT-J", "0.23, 0.09, 0.46, 0.64", "from layer 17 of 28"),
}
# What such a row says is true of every model.
_NOT_IN_PAPER = ("not claimed", "not tested")


def column(
    claims: Mapping[str, Claim], model: str, revision: str | None
) -> tuple[dict[str, Claim], str]:
    """The claims with this model's figures in the paper, and a heading that says whose they are."""
    name = PurePath(model).name.lower() if revision in _FINAL else ""
    if name == "meta-llama-3-8b":
        return dict(claims), f"Paper, {_MAIN}"
    if name not in _OTHERS:
        return dict(claims), f"Paper, on another model: {_MAIN}"
    title, accuracy, probe = _OTHERS[name]
    figures, worded = {"accuracy": accuracy, "probe": probe, **_NO_NUMBER}, {}
    for key, claim in claims.items():
        borrowed = claim.paper if claim.paper in _NOT_IN_PAPER else f"{_MAIN} only: {claim.paper}"
        worded[key] = claim._replace(paper=figures.get(key, borrowed))
    return worded, f"Paper, {title}"
