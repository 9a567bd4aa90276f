"""All that the kernel interfaces know of x86-64.

The ring readers also rely on its memory order: loads are not reordered with older loads, nor
stores with older loads, so plain accesses to the positions serve as acquire and release.
"""

SYS_PERF_EVENT_OPEN = 298
SYS_BPF = 321
PAGE_SIZE = 4096
USER_ADDRESS_LIMIT = 1 << 48
