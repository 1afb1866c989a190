"""The paper's claims, as the report states them."""

from typing import NamedTuple

FAITHFUL = 0.8


class Claim(NamedTuple):
    text: str
    measure: str  # this and the bar may name a setting, which `shown_claims` fills in
    bar: str
    paper: str = "not tested"  # its figure for Llama3-8B. `paper.py` has the other models'.


CLAIMS = {
    "accuracy": Claim(
        "The model does arithmetic (Table 3)",
        "accuracy",
        "the commonest result",
        "0.97, 0.96, 0.84, 0.92",
    ),
    "faithfulness": Claim(
        "The MLPs and the heads chosen suffice on new prompts (Figures 2, 11)",
        "faithfulness",
        "0.8",
        "0.96",
    ),
    "few_heads": Claim(
        "A few heads suffice (Figure 11)",
        "faithfulness with the top {few:.0%} of all heads",
        "0.8",
        "6, 6, 20, 6 of 1,024 heads",
    ),
    "probe": Claim(
        "The last position holds the result (Figure 3)",
        "probe accuracy in the last layer",
        "a probe on the inputs alone, shuffled labels or the commonest label",
        "from layer 16 of 32",
    ),
    "neuron_faithfulness": Claim(
        "A few neurons a layer suffice (Figure 4)",
        "faithfulness",
        "0.8 or as many random neurons",
        "200 a layer (1.5%)",
    ),
    # The pooled rate, `classified`, is not shown: an untrained model matches operand rules easily.
    "operand_rules": Claim(
        "Top neurons follow rules on the operands (Figure 6)",
        "share that match one",
        "shuffled activations or an untrained model",
        "0.91, both kinds pooled",
    ),
    "result_rules": Claim(
        "Top neurons follow rules on the result (Figure 6)",
        "share that match one",
        "shuffled activations or an untrained model",
        "0.91, both kinds pooled",
    ),
    "heuristic_knockout": Claim(
        "A heuristic serves the prompts that satisfy it (Figure 7)",
        "accuracy lost there",
        "the loss on other prompts",
        "0.30 against 0.11",
    ),
    "knockout": Claim(
        "A prompt relies on its own heuristics (Figure 8)",
        "accuracy lost",
        "the loss from random or matched neurons",
        "a far larger loss",
    ),
    "failure_neurons": Claim(
        "Wrong answers have no fewer associated neurons (Figure 9)",
        "neurons, wrong less right",
        "{margin:.0%} fewer than right answers have",
        "more",
    ),
    "failure_contribution": Claim(
        "Wrong answers get less from those neurons (Figure 9)",
        "contribution, right less wrong",
        "0 or the same for the unassociated top neurons",
        "slightly less",
    ),
}
OVERLAP = Claim(
    "Addition and subtraction share top neurons",
    "intersection over union",
    "chance",
    "not claimed",
)
