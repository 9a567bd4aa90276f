"""Gives the walker the offsets for a Perl build."""

from ebpfprof.capture.runtimes.driver import Build, Unsupported
from ebpfprof.capture.runtimes.walked import InterpreterDriver
from ebpfprof.common.text import c_string
from ebpfprof.runtimes.perl import VARIABLES
from ebpfprof.runtimes.perl.offsets import OFFSETS
from ebpfprof.worker.jobs.detect_runtimes import Evidence, Found

# A binary lists the options that change its structures. These leave alone what the walker reads.
_KNOWN_OPTIONS = (
    *("HAS_TIMES", "MULTIPLICITY", "PERLIO_LAYERS", "PERL_HASH_", "PERL_IMPLICIT_CONTEXT"),
    *("USE_64_BIT_", "USE_ITHREADS", "USE_LARGE_FILES", "USE_LOCALE", "USE_PERLIO"),
    "USE_REENTRANT_API",
)


class PerlDriver(InterpreterDriver):
    walker = "perl"

    def version(self, evidence: Evidence) -> str | None:
        parts = [evidence.found.get(f"PL_{name}") for name in ("revision", "version", "subversion")]
        numbers = [str(part.head[0]) for part in parts if part and part.head]
        return ".".join(numbers) if len(numbers) == len(parts) else None

    def settings(self, build: Build) -> dict[str, int]:
        loop = build.evidence.found["Perl_runops_standard"]
        return _settings(build) | {"loop_start": loop.address, "loop_size": loop.size}


def _settings(build: Build) -> dict[str, int]:
    """Raises unless the version and the build's options are ones that our offsets hold for."""
    if build.series not in OFFSETS:
        raise Unsupported(f"ebpfprof knows the stable series {min(OFFSETS)} to {max(OFFSETS)}")
    if "Perl_pad_sv" in build.evidence.found:
        raise Unsupported("it is a debug build")

    def symbol(name: str) -> Found:
        if f"PL_{name}" not in build.evidence.found:
            raise Unsupported(f"it does not define PL_{name}")
        return build.evidence.found[f"PL_{name}"]

    options = c_string(symbol("bincompat_options").head).split()
    if unknown := [option for option in options if not option.startswith(_KNOWN_OPTIONS)]:
        raise Unsupported(f"it was built with {unknown[0][:64]}")
    if "USE_ITHREADS" in options:
        addresses = {name: symbol(name).address for name in ("curinterp", "thr_key")}
    elif "MULTIPLICITY" in options:
        raise Unsupported("it was built with MULTIPLICITY but without threads")
    else:
        addresses = {name: symbol(name).address for name in VARIABLES}
    offsets = OFFSETS[build.series]._asdict()
    del offsets["entertry"]
    return offsets | addresses


DRIVER = PerlDriver
