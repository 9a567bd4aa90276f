"""x86-64.

The ring readers also rely on its memory order: loads are not reordered with older loads, nor
stores with older loads, so plain accesses to the positions serve as acquire and release.
"""

from ebpfprof.arch.abi import Abi, DwarfRegisters

ABI = Abi(
    title="x86-64",
    elf_machine="EM_X86_64",
    relative_relocation=8,
    call_relocations=(6, 7, 37),  # GLOB_DAT, JUMP_SLOT and IRELATIVE
    dwarf=DwarfRegisters(ra=16, fp=6, base=3, sp=7, general=range(16)),
    ucontext_offsets=(160, 168),
    user_address_limit=1 << 48,
    user_space_end=(1 << 47) - 4096,
    sys_bpf=321,
    sys_perf_event_open=298,
    sys_uretprobe=335,
    stack_pointer="rsp",
    frame_pointer="rbp",
    arguments=("rdi", "rsi", "rdx", "rcx", "r8", "r9"),
    result="rax",
    return_address_bytes=8,
    shadow_stack=r"\nx86_Thread_features:.*shstk",
    interrupt_entries=("asm_sysvec_", "asm_common_interrupt", "asm_spurious_interrupt"),
    trap_entries=("asm_exc_int3", "asm_exc_debug"),
    # A system call without arguments has one entry for 32-bit and 64-bit programs.
    kernel_alias=(
        r"^__ia32(?=_sys_(v?fork|pause|get(p|t|pp|e?u|e?g)id|getpgrp|setsid|sched_yield|sync"
        r"|vhangup|munlockall|inotify_init|rt_sigreturn|restart_syscall|ni_syscall|u(ret)?probe)$)",
        "__x64",
    ),
    library_folders=("/lib64", "/usr/lib64", "/lib", "/usr/lib", "/usr/local/lib"),
    foreign_library=rb"/(?:lib(?:x?32)|i386-linux-gnu)/",
    calibration_code=bytes.fromhex(
        "53 55 4889fb 4889f5 ffd5 48ffcb 75f9 5d 5b c3"
        "53 5b c3"  # push %rbx; pop %rbx; ret
        "53 5b c3"
        "4885ff c3"  # test %rdi, %rdi; ret
        "53 5b c3"
    ),
    calibration_functions=(18, 21, 24, 28),
)
