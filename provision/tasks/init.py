"""The `gpuherd init` command."""

import argparse
import sys
from pathlib import Path

from gpuherd.agent.protocol.advice import fab, pulumi, set_config
from gpuherd.agent.protocol.errors import HerdError
from gpuherd.core.installing import install_missing

from ..project import init


def main() -> None:
    parser = argparse.ArgumentParser(prog="gpuherd", description="Everything else is done with `pulumi` and `fab`.")
    commands = parser.add_subparsers(required=True, metavar="init")
    command = commands.add_parser("init", help="make a project, in a new folder or in your own repository")
    command.add_argument("folder", metavar="DIR", type=Path, nargs="?", default=Path())
    folder = parser.parse_args().folder
    try:
        print(*init(folder), sep="\n", flush=True)
        install_missing(print)
    except HerdError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}.\nThe project and the Python environment must be writable."
        )
    print(f"\nTo try it for free, run these in {folder.resolve()}:")
    print(
        f"  {pulumi('stack', 'init', 'trial')}\n  {set_config('backend', 'local')}\n"
        f"  {pulumi('up')}\n  {fab('deploy', 'gpu-check')}"
    )
