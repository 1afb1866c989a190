"""`jaxinterp train`."""

from jaxinterp.checkpoints.training import TrainConfig, train
from jaxinterp.cli import hosts
from jaxinterp.cli.common import Flags, say
from jaxinterp.files.config import read_config


def run(flags: Flags, *, seed: int | None) -> None:
    """Train the model that a config describes, and write these in `--out`.

    - `step<N>/` is a checkpoint in Hugging Face format, for each saved step.
    - `training.json` has the config, the held-out prompts and each checkpoint's accuracy on them.

    Training does not resume, so a folder that already holds a checkpoint is refused.
    """
    settings = read_config(flags.config, TrainConfig, {"seed": seed}, kind="train")
    hosts.require_one("train")

    def report(step: int, accuracy: dict[str, float]) -> None:
        scores = "  ".join(f"{symbol} {value:.3f}" for symbol, value in accuracy.items())
        say(f"step {step:>{len(str(settings.steps))}} of {settings.steps}, held out:  {scores}")

    train(settings, flags.out, start=flags.model, report=report)
    say(f"Saved the checkpoints and training.json in {flags.out}")
