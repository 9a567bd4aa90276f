"""Our names for the code of a test program, and those of binutils and LLVM."""

import json
import os
import subprocess
from contextlib import contextmanager

import numpy as np

from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.symbolize import SymbolizeAddresses
from tests import needs


def run(tool, *arguments, **options):
    command = [needs.tool(tool), *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


def objcopy(*arguments):
    run("objcopy", *arguments)


@contextmanager
def opened(*paths):
    files = [os.open(path, os.O_RDONLY) for path in paths]
    try:
        yield files
    finally:
        for file in files:
            os.close(file)


def names(addresses, *paths, worker=None):
    job = SymbolizeAddresses("module", np.array(addresses, np.uint64))
    with opened(*paths) as files:
        return worker.call(job, files) if worker else job.run(files)


def functions(addresses, *paths):
    return [chain[0].function for chain in names(addresses, *paths).symbols]


def nm(path, *flags):
    """The addresses of each function that has a size."""
    rows = (line.split(maxsplit=3) for line in run("nm", "-S", *flags, path).splitlines())
    return {
        row[3]: range(int(row[0], 16), int(row[0], 16) + int(row[1], 16))
        for row in rows
        if len(row) == 4 and row[2] in "tTwW"
    }


def build_id(path):
    with opened(path) as (file,):
        return ElfFile(file).build_id


def split(program, folder, *flags):
    """A stripped copy with a debug link, and the file that it links to."""
    stripped, debug = folder / program.name, folder / f"{program.name}.debug"
    run("objcopy", "--only-keep-debug", *flags, program, debug)
    run("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", program, stripped)
    return stripped, debug


def llvm_places(path, addresses):
    """For each address, outermost first: the mangled name, the file's name and the line."""
    query = "".join(f"{address:#x}\n" for address in addresses)
    output = run("llvm-symbolizer", "--output-style=JSON", "--no-demangle", "-e", path, input=query)
    return [
        [
            (place["FunctionName"], os.path.basename(place["FileName"]), place["Line"])
            for place in reversed(json.loads(line)["Symbol"])
        ]
        for line in output.splitlines()
    ]
