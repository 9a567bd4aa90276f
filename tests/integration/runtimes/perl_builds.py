"""Compiles C against the headers of a Perl."""

import subprocess

from tests import needs
from tests.conftest import PROGRAMS


def compile_for(perl, source, output, *flags):
    asking = [perl, "-MConfig", "-e", "print $Config{archlibexp}"]
    headers = f"{subprocess.check_output(asking, text=True)}/CORE"
    # conda-forge's 5.32 was configured under a C library that still had this header.
    (output.parent / "xlocale.h").touch()
    command = [needs.tool("gcc"), "-O2", "-w", "-D_GNU_SOURCE", "-D_REENTRANT", "-I", headers]
    command += ["-I", output.parent, PROGRAMS / source, "-o", output, *flags]
    subprocess.run(command, check=True)
    return output


def extension_for(perl, folder):
    return compile_for(perl, "perl_extension.c", folder / "extension.so", "-shared", "-fPIC")
