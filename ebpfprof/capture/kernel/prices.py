"""What perf events and forks cost a target, where no BPF program can time it.

These were measured in a virtual machine, with caches as cold as a real program leaves them. The
events get about a hundredth of the targets' CPU time, so a host on which their prices are off by
half moves the overhead by half a point. `python -m bench neighbours` checks them.
"""

SWITCH_NS = 1500
"""A thread that has events of its own leaves its CPU and comes back."""
COPY_NS = 3000
"""A new thread inherits one event, and drops it at its exit."""
WAKEUP_NS = 5000
"""A record wakes the collector, by way of an interrupt."""
REPORT_NS = 500
"""A record of the sideband is written."""
HOOK_NS = 800
"""A BPF program on fork or exit finds a target, and writes to a map or a ring."""
PROBED_FORK_NS = 20_000
"""Once a breakpoint has been set in a mapping, every fork copies its page tables, and the child
tears them down. That lasts until the process execs. The figure is for the C library."""
COUNT_NS = 80
"""An event counts one page fault."""
ENTRY_NS = 250
"""An event runs a BPF program that returns at once."""
SAMPLE_NS = 600
"""It goes on to take a stack. This is what comes before the part that it times itself."""
WINDOW_NS = 50_000
"""The interrupts that a running thread takes while events are opened, read and closed."""
WATCHPOINT_NS = 6000
"""A thread traps at a hardware watchpoint, and a BPF program is run."""
