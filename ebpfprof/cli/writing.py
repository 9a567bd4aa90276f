"""The `-o FILE` of the commands that read recordings."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable
from ebpfprof.recording.destination import Destination, cannot_write


@contextmanager
def output_file(output: Path, recordings: Iterable[Path], *, force: bool) -> Iterator[BinaryIO]:
    """A new, private file. If writing it fails, the one that it was to replace comes back."""
    if os.path.exists(output) and any(map(output.samefile, recordings)):
        raise UserError(
            f"{printable(str(output))} is the recording itself.", "Choose another name with -o."
        )
    destination = None if _is_stream(output) else Destination(output, force=force)
    try:
        with output.open("ab") as out:
            yield out
    except BaseException as error:
        if destination:
            destination.undo()
        if isinstance(error, OSError) and not isinstance(error, BrokenPipeError):
            raise cannot_write(output, error) from error
        raise
    if destination:
        destination.keep()


def _is_stream(output: Path) -> bool:
    """A device, a pipe or a name for a descriptor is written to, not replaced."""
    if not os.path.exists(output) or output.is_dir():
        return False
    names_descriptor = str(output.parent) in ("/dev", "/dev/fd", "/proc/self/fd")
    return not output.is_file() or (names_descriptor and output.is_symlink())
