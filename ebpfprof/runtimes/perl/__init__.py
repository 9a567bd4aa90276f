"""Perl 5. Its frames are walked by bpf/runtimes/perl.h."""

from ebpfprof.common.runtimes import FrameNames, Runtime, Signature

VARIABLES = ("op", "curcop", "curstackinfo", "top_env", "start_env", "main_root", "eval_root")
"""What the walker reads of an interpreter. Without threads each is a global, named PL_NAME."""

_BINARY = r"(lib)?perl[.\d]*(so[.\d]*)?"

RUNTIME = Runtime(
    name="perl",
    title="Perl",
    signature=Signature(
        marks=("Perl_runops_standard",),
        symbols=(
            *("PL_revision", "PL_version", "PL_subversion", "PL_bincompat_options"),
            *("PL_curinterp", "PL_thr_key", "Perl_pad_sv"),
            *(f"PL_{name}" for name in VARIABLES),
        ),
    ),
    frames=FrameNames(
        modules=f"{_BINARY}$",
        # Perl takes its values from malloc, so the site of a block is the statement that ran.
        allocator_wrappers=rf"(?-i:(Perl|PerlIO[A-Za-z]*|S)_[\w.]+)|{_BINARY}\+0x\w+",
    ),
)
