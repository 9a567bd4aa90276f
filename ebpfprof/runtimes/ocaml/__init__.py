"""OCaml. Its frames are native, with symbols and CFI that need a few corrections."""

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature

DOMAIN_FIELD = "domain_field_caml_"
VERSION_PARTS = ("version_major", "version_minor", "version_patch")

RUNTIME = Runtime(
    name="ocaml",
    title="OCaml",
    signature=Signature(
        marks=("caml_alloc_shr",), texts=(rb"\0([45]\.\d\d?\.\d)(?:[+~][!-~]*)?\0",)
    ),
    frames=FrameNames(
        functions=r"caml_|Stdlib\b|Camlinternal"
        r"|(mark|clean|sweep|major_collection|\w+_major)_slice$|do_compaction$",
        modules="ocamlrun$",
        files=r"(^|/)runtime/[^/]+\.[chS]$",
        allocator_wrappers="caml_stat_(alloc|free)",
        program_files=r"\.ml$",
        no_return_probe="caml.*",
        unstable_suffix=r"((?:caml)?[A-Z]\w*(?:\.|__)[\w.']+?)_\d+",
    ),
    code_moving=CodeMoving(program_mark="caml_start_program"),
)
