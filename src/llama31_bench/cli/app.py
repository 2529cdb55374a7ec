"""`llama31-bench`."""

import errno
import sys

import typer

from llama31_bench.cli import data, plan, train
from llama31_bench.cli.output import quiet_libraries, say, say_json
from llama31_bench.errors import BadInput, Exit, RunFailed

app = typer.Typer(
    help="MLPerf Training for Llama 3.1 405B and 8B.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train.train, data.prepare, data.index, plan.plan):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    quiet_libraries()
    try:
        app(arguments, prog_name="llama31-bench")
    except BadInput as error:
        if "--json" in arguments:
            say_json({"problems": error.problems})
        _fail("\n  ".join(error.problems), Exit.BAD_INPUT)
    except RunFailed as error:
        _fail(str(error), Exit.CRASHED)
    except OSError as error:
        wrong_path = isinstance(
            error, FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError | PermissionError
        )
        unusable = wrong_path or error.errno in (errno.EROFS, errno.ENAMETOOLONG)
        _fail(
            f"{error.filename}: {error.strerror}" if error.filename else str(error),
            Exit.BAD_INPUT if unusable else Exit.CRASHED,
        )


def _fail(message: str, status: Exit) -> None:
    say(f"error: {message}", "red", stderr=True)
    sys.exit(status)
