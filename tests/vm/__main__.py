"""python -m tests.vm 6.1 -- CMD..."""

import sys
from pathlib import Path

import click

from tests.vm import guest, kernels


@click.command()
@click.argument("series", type=click.Choice(list(kernels.METAPACKAGES)))
@click.argument("command", nargs=-1, required=True)
@click.option("--out", type=click.Path(exists=True, file_okay=False), help="The guest's $OUT.")
@click.option("--share", multiple=True, help="A path under /tmp that the guest should see.")
@click.option("--timeout", default=300.0, show_default=True, help="In seconds.")
@click.option("--cpus", default=2, show_default=True)
@click.option(
    "--option", "options", multiple=True, help="An addition to the kernel's command line."
)
@click.option("--systemd", is_flag=True, help="Boot systemd, and run the command as a service.")
@click.option("--log", type=click.Path(dir_okay=False, path_type=Path), help="Save dmesg here.")
def main(series, command, log, **settings):
    """Run COMMAND as root on one of Debian's kernels. Exits with its status; 124 on a fault."""
    if not Path(kernels.KERNELS / series).exists():
        kernels.fetch(series)
    try:
        result = guest.run(series, command, echo=True, **settings)
    except guest.GuestError as error:
        click.echo(error, err=True)
        sys.exit(124)
    if log:
        log.write_text(result.kernel_log)
    sys.exit(result.status)


main()
