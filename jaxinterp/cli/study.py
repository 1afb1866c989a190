"""`jaxinterp study`: the arithmetic study of one model."""

from functools import partial

from jaxinterp.arithmetic import run_study
from jaxinterp.arithmetic.layers import check_layers
from jaxinterp.arithmetic.plan import ASSUMED, study_stages
from jaxinterp.arithmetic.reporting import Json, number
from jaxinterp.arithmetic.settings import OPERATORS
from jaxinterp.arithmetic.study import check_settings, study_settings
from jaxinterp.arithmetic.summary import shown_claims
from jaxinterp.cli import dry_run, hosts
from jaxinterp.cli.common import Flags, say, say_table
from jaxinterp.files.owned import REPORT, check_outputs


def run(flags: Flags) -> None:
    """Run the study that a config describes, and write `report.html` in `--out`.

    A second run into the same folder resumes, and is refused if the settings differ.
    """
    config, model, out = flags.config, flags.model, flags.out
    overrides = {"revision": flags.revision, "dtype": flags.dtype}
    settings = study_settings(config, model, overrides)
    check_settings(settings, [])
    work = partial(study_stages, settings=settings)
    planned = dry_run.PlannedCommand(flags, settings, work, (ASSUMED,), check_spec=check_layers)
    if flags.dry_run:
        dry_run.report(planned)
        return
    hosts.require_one("study")
    check_outputs(out, REPORT)
    mesh = dry_run.check(planned)
    summary = run_study(config, out=out, model=model, overrides=overrides, mesh=mesh)
    studied = {}
    for sign, entry in summary["operators"].items():
        if entry["skipped"]:
            say(f"Skipped {OPERATORS[sign]}. {entry['skipped']}")
        else:
            studied[OPERATORS[sign]] = entry["claims"]
    if studied:
        rows = [
            [name, *(_cell(verdicts.get(name)) for verdicts in studied.values())]
            for name in shown_claims(summary["settings"])
        ]
        say_table(["claim", *studied], rows)
    say(f"Report: {out / 'report.html'}")


def _cell(verdict: Json | None) -> str:
    return "-" if verdict is None else f"{verdict['verdict']} {number(verdict['value']):>5}"
