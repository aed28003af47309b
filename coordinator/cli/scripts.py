"""Running the user's script in this process, so that its coordinators are within reach."""

import os
import runpy
import signal
import sys

import click

script_argument = click.argument("script", type=click.Path(exists=True, dir_okay=False))
script_arguments = click.argument("arguments", nargs=-1, type=click.UNPROCESSED)


def run_script(script: str, arguments: tuple[str, ...]) -> str | int | None:
    """Do as `python SCRIPT ARGUMENTS` would, and return what to give `sys.exit`."""
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        runpy.run_path(os.path.abspath(script), run_name="__main__")
    except SystemExit as exit:
        return exit.code
    except (Exception, KeyboardInterrupt) as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            frames = frames.tb_next
        # Click would reword some errors, so the traceback is printed here.
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.last_value = error  # A coordinator that is still open looks here as it closes.
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0
