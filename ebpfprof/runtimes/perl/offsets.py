"""What differs between Perl's versions, as tests/programs/perl_offsets.c prints it."""

from typing import NamedTuple


class Offsets(NamedTuple):
    """See `struct perl` in bpf/runtimes/perl.h. The first seven are those of a threaded build."""

    op: int
    curcop: int
    curstackinfo: int
    top_env: int
    start_env: int
    main_root: int
    eval_root: int
    stash_aux: int
    slab_slots: int
    entertry: int
    """The opcode that starts an eval block."""


OFFSETS = {
    "5.32": Offsets(8, 224, 240, 776, 784, 1824, 1840, 0, 0, 347),
    "5.34": Offsets(8, 208, 224, 760, 768, 1808, 1824, 0, 40, 347),
    "5.36": Offsets(8, 208, 224, 760, 768, 1808, 1824, 32, 40, 347),
    "5.38": Offsets(8, 208, 224, 776, 784, 1592, 1608, 32, 40, 350),
    "5.40": Offsets(8, 208, 224, 776, 784, 1592, 1608, 32, 40, 350),
    "5.42": Offsets(8, 208, 224, 776, 784, 1592, 1608, 32, 40, 354),
    "5.44": Offsets(8, 208, 224, 776, 784, 1592, 1608, 32, 40, 354),
}
