"""The facts about a processor that every process may use."""

from typing import NamedTuple


class DwarfRegisters(NamedTuple):
    """The numbers of the registers that the unwinder restores."""

    ra: int
    fp: int
    base: int
    """The other register that CFAs are based on."""
    sp: int
    general: range


class Abi(NamedTuple):
    """Registers go by the names of their fields in `struct cpu_registers`, in bpf/arch/."""

    title: str
    elf_machine: str
    relative_relocation: int
    call_relocations: tuple[int, ...]
    """The types of the relocations that put a function's address into the GOT."""
    dwarf: DwarfRegisters
    ucontext_offsets: tuple[int, int]
    """Where the stack pointer and the pc are in the kernel's `struct ucontext`."""
    user_address_limit: int
    user_space_end: int
    """/proc/PID/pagemap has entries up to this address."""
    sys_bpf: int
    sys_perf_event_open: int
    sys_uretprobe: int
    stack_pointer: str
    frame_pointer: str
    arguments: tuple[str, ...]
    result: str
    return_address_bytes: int
    """How many bytes a call pushes on the stack."""
    shadow_stack: str
    """A regular expression that matches /proc/PID/status if the thread has a shadow stack."""
    interrupt_entries: tuple[str, ...]
    """Prefixes of the kernel's functions that hardware interrupts enter."""
    trap_entries: tuple[str, ...]
    """The kernel's functions that a probe's breakpoint and its single step enter."""
    kernel_alias: tuple[str, str]
    """Of the names at one address the kernel gives the first. This regular expression and its
    replacement turn a misleading one into the usual one."""
    library_folders: tuple[str, ...]
    """Where the dynamic loader looks last."""
    foreign_library: bytes
    """A regular expression for the paths in ld.so.cache that belong to another ABI."""
    calibration_code: bytes
    """Starts with a function that calls its second argument as often as its first one says."""
    calibration_functions: tuple[int, int, int, int]
    """Offsets in that code of functions to time: without a probe, with a probe that the kernel
    emulates, with one that it single-steps, and with a return probe."""
