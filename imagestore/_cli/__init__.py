"""The command line: arguments in, text out. Each command has a module of its own."""

import io
import signal
import sys
import threading
import warnings

import click

from imagestore._base.errors import ImageStoreError
from imagestore._cli.crop import crop
from imagestore._cli.demo import demo
from imagestore._cli.export import export
from imagestore._cli.info import info
from imagestore._cli.migrate import migrate
from imagestore._cli.repair import repair
from imagestore._cli.show import show
from imagestore._cli.verify import verify


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="imagestore")
def commands() -> None:
    """Keep millions of images on disk and crop them fast.

    \b
    Example:
      imagestore migrate batches/ photos.zarr
      imagestore info photos.zarr
    """


commands.add_command(crop)
commands.add_command(demo)
commands.add_command(export)
commands.add_command(info)
commands.add_command(migrate)
commands.add_command(repair)
commands.add_command(show)
commands.add_command(verify)


def _repeat_lost_interrupt(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops a Ctrl-C that falls within a finaliser, and Dask runs one for each task."""
    if isinstance(unraisable.exc_value, KeyboardInterrupt):
        timer = threading.Timer(0.05, signal.raise_signal, [signal.SIGINT])  # Sent at once, it would be dropped again.
        timer.daemon = True
        timer.start()
    else:
        sys.__unraisablehook__(unraisable)


def main() -> None:
    """Run a command. A failure is one plain message and a non-zero exit."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The console's encoding may lack letters of a path or an id.
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Warning: {message}", err=True)
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        # On Windows click would expand every argument, so that the path photos[1] could open photos1.
        commands(prog_name="imagestore", windows_expand_args=False)
    except (ImageStoreError, OSError) as error:
        sys.exit(f"Error: {error}")
    except MemoryError:
        sys.exit("Error: there is not enough memory for this. Close other programs, or work on less at once.")
    except Exception as error:
        sys.exit(f"Error: {type(error).__name__}: {error}\nThis is a fault in imagestore; please report it.")
