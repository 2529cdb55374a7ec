"""`llama31-bench`."""

import atexit
import gc
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from llama31_bench.cli import compare, convert, data, health, init, job, plan, profile, results, simulate, status, train
from llama31_bench.cli.output import say_json
from llama31_bench.compat.libraries import skip_last_collection
from llama31_bench.compat.warnings import quiet_libraries
from llama31_bench.errors import BadInput
from llama31_bench.launch import failures

app = typer.Typer(
    help="MLPerf Training for Llama 3.1 405B and 8B.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"llama31-bench {version('llama31-bench')}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


app.command()(init.init)
app.command(context_settings={"ignore_unknown_options": True})(train.train)
app.add_typer(job.app, name="job", hidden=True)
for command in (
    data.prepare,
    data.index,
    plan.plan,
    profile.profile,
    simulate.simulate,
    health.health,
    status.status,
    compare.compare,
    convert.convert,
    results.check,
    results.score,
    results.report,
    results.package,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    if arguments is None:
        arguments = sys.argv[1:]
        # The libraries' imports leave many live objects. Searching them for garbage, again and again as they come
        # and once more at exit, would add seconds to every command that trains.
        gc.set_threshold(100_000)
        atexit.register(skip_last_collection)
    quiet_libraries()
    try:
        app(arguments, prog_name="llama31-bench")
    except failures.EXPECTED as error:
        if "--json" in arguments and isinstance(error, BadInput):
            say_json({"problems": error.problems})
        sys.exit(failures.report(error))
