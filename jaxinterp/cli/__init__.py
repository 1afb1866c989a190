"""The commands and their flags. Each command's module is imported only when it runs."""

import dataclasses
import importlib
import inspect
import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxinterp import compile_cache
from jaxinterp.cli import process
from jaxinterp.cli.common import Flags, say
from jaxinterp.errors import InputError

app = typer.Typer(
    help="Exact, fast activation patching, ablation and probing of language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # Formatting help with rich would double the time that --help takes.
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _option(text: str, metavar: str) -> Any:
    return typer.Option(help=text, metavar=metavar)


Config = Annotated[
    str, typer.Argument(help="A TOML file or a bundled config's name. Flags override its keys.")
]
Model = Annotated[str | None, _option("A hub id, a folder or 'embedded'.", "NAME")]
Revision = Annotated[str | None, _option("A branch, tag, commit or checkpoint subfolder.", "NAME")]
Out = Annotated[Path, _option("The folder for the results.", "DIR")]
Dtype = Annotated[str | None, _option("float32, bfloat16 or mixed. Overrides the config.", "TYPE")]
Mesh = Annotated[
    str | None, _option("The device mesh, such as data=2,model=2. By default, all devices.", "AXES")
]
Shard = Annotated[str | None, _option("Do part I of N of the work, counted from 0.", "I/N")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Print the cost and stop. No weight is fetched.")
]
Device = Annotated[str | None, _option("Plan a dry run for h100, a100, v5e or v6e.", "NAME")]
HostMemory = Annotated[str | None, _option("The host's memory to plan for, such as 256GB.", "SIZE")]


def _run(command: str, arguments: dict[str, Any]) -> None:
    """Call `run` in the command's module, with the flags that commands share in one `Flags`.

    The other flags go by name, and so does a shared one that `run` asks for by name.
    """
    shared = {field.name for field in dataclasses.fields(Flags)} & arguments.keys()
    flags = Flags(command, **{name: arguments[name] for name in shared})
    run = importlib.import_module(f"{__name__}.{command}").run
    unnamed = shared - inspect.signature(run).parameters.keys()
    run(flags=flags, **{name: arguments[name] for name in arguments.keys() - unnamed})


@app.command()
def sweep(
    config: Config = "gpt2-heads",
    model: Model = None,
    revision: Revision = None,
    out: Out = Path("runs/sweep"),
    dtype: Dtype = None,
    mesh: Mesh = None,
    shard: Shard = None,
    memory: Annotated[
        str | None, _option("The most working memory per device, such as 4GB.", "SIZE")
    ] = None,
    dry_run: DryRun = False,
    distributed: Annotated[
        bool, typer.Option("--distributed", help="Join the other hosts of a TPU pod or SLURM job.")
    ] = False,
    coordinator: Annotated[str | None, _option("The address of process 0.", "HOST:PORT")] = None,
    processes: Annotated[int | None, _option("How many processes take part.", "N")] = None,
    process_id: Annotated[int | None, _option("This process's number, from 0.", "I")] = None,
    device: Device = None,
    host_memory: HostMemory = None,
) -> None:
    """Patch or ablate each head, layer, position, expert, neuron or feature in turn."""
    _run("sweep", locals())


@app.command("eval")
def evaluate(
    config: Config = "embedded",
    model: Model = None,
    revision: Revision = None,
    out: Out = Path("runs/eval"),
    dtype: Dtype = None,
    mesh: Mesh = None,
    dry_run: DryRun = False,
    device: Device = None,
    host_memory: HostMemory = None,
) -> None:
    """Generate answers to tasks and grade them exactly."""
    _run("eval", locals())


@app.command()
def explain(
    model: Annotated[str, typer.Argument(help="A hub id, a folder or 'embedded'.")],
    prompt: Annotated[str, typer.Argument(help="The text. Put -- before one that starts with -.")],
    answer: Annotated[
        list[str] | None,
        _option("A next token to explain. By default, up to 10 likely ones.", "TOKEN"),
    ] = None,
    transcoders: Annotated[
        str | None, _option("A hub id or folder of transcoders, to draw their features.", "NAME")
    ] = None,
    max_nodes: Annotated[int, _option("The most neurons or features, before pruning.", "N")] = 4096,
    revision: Revision = None,
    out: Out = Path("runs/explain"),
    dtype: Annotated[str | None, _option("float32, the default, or mixed.", "TYPE")] = None,
    mesh: Annotated[str | None, _option("Such as data=2,model=2. By default, one.", "AXES")] = None,
    memory: Annotated[
        str | None, _option("Working memory per device, such as 4GB.", "SIZE")
    ] = None,
) -> None:
    """Draw the attribution graph behind one prompt, and check it against the real model."""
    _run("explain", locals())


@app.command()
def study(
    config: Config = "embedded",
    model: Model = None,
    revision: Revision = None,
    out: Out = Path("runs/study"),
    dtype: Dtype = None,
    mesh: Mesh = None,
    dry_run: DryRun = False,
    device: Device = None,
    host_memory: HostMemory = None,
) -> None:
    """Test "Arithmetic Without Algorithms" on a model."""
    _run("study", locals())


@app.command()
def checkpoints(
    config: Config = "embedded",
    model: Model = None,
    out: Out = Path("runs/checkpoints"),
    delete_downloads: Annotated[
        bool, typer.Option("--delete-downloads", help="Delete each download once it is loaded.")
    ] = False,
    dtype: Dtype = None,
    mesh: Mesh = None,
    shard: Shard = None,
    dry_run: DryRun = False,
    device: Device = None,
    host_memory: HostMemory = None,
) -> None:
    """Repeat an analysis over a model's training checkpoints."""
    _run("checkpoints", locals())


@app.command()
def train(
    config: Config = "embedded",
    out: Out = Path("runs/train"),
    seed: Annotated[int | None, _option("Overrides the config's seed.", "N")] = None,
    model: Annotated[str | None, _option("A folder with a model to start from.", "DIR")] = None,
) -> None:
    """Train a small Llama on arithmetic and save its checkpoints."""
    _run("train", locals())


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    say(f"Warning: {compile_cache.heal_cache(str(message))}", file=sys.stderr)


def main() -> None:
    """Run a command as `jaxinterp COMMAND`, or as `python -m jaxinterp COMMAND`.

    - The exit status is 0 on success and 130 on Ctrl-C. Bad input, or a failed read or write, gives
      one message and status 2, and leaves earlier results as they were.
    - No command replaces a file that it did not write, or a file that it reads. If `--out` holds
      such a file under the name of a result, the command is refused before the model loads. So are
      `ji.arithmetic.run_study`, `ji.arithmetic.run_dynamics` and `ji.checkpoints.run`.
    - In the CSV files that the commands write, text that a spreadsheet would run as a formula, such
      as `=1+1` or `-5+3=`, gets a leading apostrophe.
    - On an accelerator, a command whose flags and config name no dtype suggests `--dtype mixed`.
    - Compiled code is kept in the folder of `ji.cache_compiled_code`, so a second run compiles
      nothing. A command deletes an entry that it finds damaged in the default folder.
    - On glibc, a command has the allocator keep freed memory.
    - `--help` imports no JAX, and answers in 0.1 s.
    """
    process.keep_freed_memory()
    compile_cache.cache_compiled_code()
    # transformers would otherwise announce that torch, which nothing here needs, is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    warnings.showwarning = _show_warning
    try:
        app(prog_name="jaxinterp")
    except InputError as error:
        say(f"Error: {error}", file=sys.stderr)
        sys.exit(2)
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        say(f"Error: {where}{error.strerror or error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
