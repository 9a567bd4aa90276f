"""CRuby. Its frames are walked by bpf/runtimes/ruby.h."""

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature

RUNTIME = Runtime(
    name="ruby",
    title="Ruby",
    signature=Signature(marks=("ruby_version",), symbols=("ruby_platform",)),
    global_lock="GVL",
    frames=FrameNames(modules=r"(lib)?ruby[-.\d]*(so[.\d]*)?$", files="^<internal:"),
    code_moving=CodeMoving(executables=r"ruby[\d.]*[dt]?"),
)
