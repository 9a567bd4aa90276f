"""All that the kernel interfaces know of x86-64.

The ring readers also rely on its memory order: loads are not reordered with older loads, nor
stores with older loads, so plain accesses to the positions serve as acquire and release.
"""

SYS_PERF_EVENT_OPEN = 298
SYS_BPF = 321
PAGE_SIZE = 4096
USER_ADDRESS_LIMIT = 1 << 48
SYS_URETPROBE = 335

TRIAL_CODE = bytes.fromhex(
    "53 55 4889fb 4889f5 ffd5 48ffcb 75f9 5d 5b c3"  # Calls its second argument `first` times.
    "53 5b c3"  # push %rbx; pop %rbx; ret
    "53 5b c3"
    "4885ff c3"  # test %rdi, %rdi; ret
    "53 5b c3"
)
TRIAL_FUNCTIONS = (18, 21, 24, 28)
"""Offsets of one to leave alone, one that is emulated, one that is stepped, and one more."""
