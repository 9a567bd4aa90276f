"""OCaml. Its frames are native, with symbols and CFI that need a few corrections."""

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature

DOMAIN_FIELD = "domain_field_caml_"

RUNTIME = Runtime(
    name="ocaml",
    title="OCaml",
    signature=Signature(
        marks=("caml_alloc_shr",),
        texts=(
            # Sys.ocaml_version, after the header of a short string; or the bytecode interpreter's.
            rb"\xfc[\x07\x0b\x0f]\0{6}([45]\.\d\d?\.\d)[\0+~]",
            rb"\0([45]\.\d\d?\.\d)(?:[+~][!-~]*)?\0",
        ),
        text_sections=(".rodata", ".data"),
    ),
    frames=FrameNames(
        functions=r"caml_|Stdlib\b|Camlinternal"
        r"|(mark|clean|sweep|major_collection|\w+_major)_slice$|do_compaction$",
        modules="ocamlrun$",
        files=r"(^|/)runtime/[^/]+\.[chS]$",
        allocator_wrappers="caml_stat_(alloc|free)",
        program_files=r"\.ml$",
        no_return_probe="caml.*",
        border_labels="caml.*code_(begin|end)",
        unstable_suffix=r"((?:caml)?[A-Z]\w*(?:\.|__)[\w.']+?)_\d+",
    ),
    code_moving=CodeMoving(program_mark="caml_start_program"),
)
