"""Planning a command before any weight is fetched: `--dry-run` prints what every run checks."""

import sys
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import jax

from jaxinterp.cli.common import Flags, parse_mesh, say, say_table
from jaxinterp.cli.settings import ModelConfig
from jaxinterp.engine import costs, devices
from jaxinterp.errors import InputError, size_text, suggest
from jaxinterp.files.config import find_config, read_toml
from jaxinterp.loading.networks import Description, describe
from jaxinterp.loading.sources import local_folder
from jaxinterp.model.api import Model, load
from jaxinterp.nn.attaching import Dictionary
from jaxinterp.nn.products import wide
from jaxinterp.nn.sharding import make_mesh
from jaxinterp.nn.spec import Spec
from jaxinterp.planning.plan import DryRunPlan, Setup, Work, make_plan

if TYPE_CHECKING:
    from jaxinterp.arithmetic.settings import StudySettings

REMOTE_HOST_BYTES = 128 * 10**9  # with --device, unless --host-memory says otherwise


@dataclass(frozen=True)
class PlannedCommand:
    """What a command is about to do."""

    flags: Flags
    settings: "ModelConfig | StudySettings"  # for the model, its revision and its dtype
    work: Work
    notes: tuple[str, ...] = ()  # what its plan assumes
    steps: int = 1  # how many checkpoints it loads
    checkpoint: str | None = None  # the revision that stands for them all
    dictionaries: Sequence[tuple[Dictionary, str]] = ()  # to attach, each with its site's name
    # This refuses an architecture that the command cannot take, whether or not its weights fit.
    check_spec: Callable[[Spec], None] | None = None


def report(run: PlannedCommand) -> None:
    """Print the plan of a run, and refuse the run if it does not fit.

    A dry run checks the config, the prompts and the selections. It checks each stage as the stage's
    tool would, and cuts the stage into chunks as the run would.

    Without `--device`, the plan is for this machine: all of its devices, the smallest `model` axis
    at which the weights fit, and its memory or the limit of its container or SLURM job. With
    `--device`, the plan is for one device and 128 GB of host memory. `--mesh` and `--host-memory`
    override both, and the mesh's devices need not exist here. The devices have this much memory:

    - `h100` and `a100` have 63.7 GB, which is JAX's default pool: three quarters of an 80 GB card.
    - `v5e` has 16 GB, and `v6e` has 32 GB.

    On a CPU, the host's figure includes the device's. A plan makes these assumptions:

    - If the hub is out of reach or the model is gated, a bundled card of the model's shapes stands
      in. A card has no tokenizer, so lengths are estimated at one token for each word, number and
      sign, and the plan says so.
    - In mixed, weights have the type that they were published in.
    - An evaluation generates all `max_tokens` for every task.
    - In a study, the model solves every operator, and the task with the longest prompts stands for
      all. The later half of the layers are the late layers, unless the config says otherwise. The
      untrained control is a whole second model.
    - A token counts only the experts that it runs. A sweep over experts counts every cell, because
      the routing is not yet known. The real run skips a cell whose expert no selected token chose.
    - A series is planned whole, whatever `--shard` says. Work already in `--out` is not subtracted.
    - A `[function]` is not run, so only the weights are counted.
    - FLOPs are those of the weight matrices. For plain passes they leave out the saving from a
      prefix that different prompts share, and for probes they leave out the training.
    """
    setup, notes = _setup(run), list(run.notes)
    if _lacks_tokenizer(setup):
        from jaxinterp.planning.stand_in import StandIn

        stand_in = StandIn(setup.name, setup.description.spec.vocab)
        setup = replace(setup, description=setup.description._replace(tokenizer=stand_in))
        notes.append("Lengths are estimated, at one token for each word, number and sign.")
    plan = make_plan(setup, run.work)
    _show(plan, run.steps)
    for note in notes:
        say(note)
    _mention_mixed(run.flags, setup)
    plan.require_fit(run.work)
    say("It fits.")


def check(run: PlannedCommand, description: Description | None = None) -> dict[str, int] | None:
    """Refuse a run that does not fit here. Returns its mesh, or None for one device."""
    if run.flags.mesh is not None:
        make_mesh(parse_mesh(run.flags.mesh))  # refuses more devices than there are
    with warnings.catch_warnings(action="ignore"):  # the run itself will give them
        setup = _setup(run, description)
        # Then the hub is out of reach, as loading will say.
        work: Work = (lambda _: {}) if _lacks_tokenizer(setup) else run.work
        make_plan(setup, work).require_fit(work)
    _mention_mixed(run.flags, setup)
    if run.flags.mesh is None and setup.data * setup.model == 1:
        return None
    return {"data": setup.data, "model": setup.model}


def load_checked(run: PlannedCommand) -> Model:
    """Load the run's model with its dictionaries attached, unless `check` refuses the run."""
    settings, mesh = run.settings, check(run)
    model = load(str(settings.model), revision=settings.revision, dtype=settings.dtype, mesh=mesh)
    for dictionary, name in run.dictionaries:
        model = model.attach(dictionary, name)
    return model


def _setup(run: PlannedCommand, description: Description | None = None) -> Setup:
    flags, name, dtype = run.flags, str(run.settings.model), run.settings.dtype
    if flags.device is None:
        device, host, count = devices.current(), devices.host_bytes(), jax.device_count()
    elif flags.device.lower() in devices.KNOWN:
        device, host, count = devices.KNOWN[flags.device.lower()], REMOTE_HOST_BYTES, 1
    else:
        hint = suggest(flags.device, devices.KNOWN)
        raise InputError(f"--device {flags.device!r} is not known. {hint}")
    description = description or describe(name, revision=run.checkpoint or run.settings.revision)
    if run.check_spec is not None:
        run.check_spec(description.spec)
    setup = Setup(name, description, dtype, device, host, dictionaries=run.dictionaries)
    if flags.host_memory is not None:
        try:
            setup = replace(setup, host_memory=costs.budget(setup.network, flags.host_memory))
        except InputError:
            raise InputError(
                f"--host-memory {flags.host_memory!r} is not a size. Write it like 128GB."
            ) from None
    if flags.mesh is None:
        return setup.spread_over(count)
    sizes = parse_mesh(flags.mesh)
    return replace(setup, data=sizes["data"], model=sizes["model"])


def _lacks_tokenizer(setup: Setup) -> bool:
    return setup.description.tokenizer is None and local_folder(setup.name) is None


def _mention_mixed(flags: Flags, setup: Setup) -> None:
    config = find_config(flags.config, flags.command)
    asked = flags.dtype is not None or "dtype" in read_toml(config)
    if not (asked or setup.device.is_cpu) and jax.process_index() == 0:
        say(
            "Note: float32 makes little use of an accelerator's matrix units. --dtype mixed uses "
            "them, and errs by under 1% of a typical effect. Give --dtype float32 to leave out "
            "this note.",
            file=sys.stderr,
        )


def _show(plan: DryRunPlan, steps: int) -> None:
    setup, device, stages = plan.setup, plan.setup.device, plan.stages.values()
    lines = {
        "Model": f"{setup.name}, {setup.dtype}",
        "Device": "CPU" if device.memory is None else f"{device.name}, {size_text(device.memory)}",
        "Mesh": setup.mesh_text,
        "FLOPs": f"{sum(stage.flops for stage in stages):.2e}",
    }
    if (sweep := plan.stages.get("sweep") or plan.stages.get("attribution")) is not None:
        entry_bytes = wide(setup.network.dtype).itemsize
        lines["Cells"] = f"{sweep.cells:,}, each on {sweep.prompts:,} prompts"
        lines["Result"] = size_text(steps * sweep.cells * sweep.prompts * entry_bytes)
        if sweep.plain_flops:
            lines["FLOPs"] += f" (one full pass a cell would take {sweep.plain_flops:.2e})"
    weights, working = setup.weight_bytes, max(stage.activation_bytes for stage in stages)
    lines["Memory per device"] = (
        f"{size_text(weights + working)} ({size_text(weights)} of weights and "
        f"{size_text(working)} of working memory)"
    )
    if not setup.holds_weights:
        lines["FLOPs"] = "not planned, since the weights do not fit"
        lines["Memory per device"] = f"too much ({size_text(weights)} of weights alone)"
    host = max(map(plan.host_bytes, stages))
    lines["Host memory"] = f"{size_text(host)} of {size_text(setup.host_memory)}"
    lines["Download"] = "nothing: the weights are on this machine"
    if download := setup.description.download_bytes:
        each = f" for each of {steps} checkpoints" if steps > 1 else ""
        lines["Download"] = size_text(download) + each
    for name, text in lines.items():
        say(f"{name + ':':<19}{text}")
    say()
    say_table(
        ["stage", "FLOPs", "device", "host", "prompts at once"],
        [
            [
                name,
                f"{stage.flops:.2e}",
                size_text(plan.device_bytes(stage)),
                size_text(plan.host_bytes(stage)),
                f"{stage.at_once:,}" if stage.at_once else "-",
            ]
            for name, stage in plan.stages.items()
        ],
    )
    say()
