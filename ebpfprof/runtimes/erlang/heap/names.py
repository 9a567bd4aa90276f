"""Names processes: by their registered names, or else by the calls that they started with."""

import numpy as np

from ebpfprof.common.arrays import I64, Rows, ranges
from ebpfprof.runtimes.erlang.heap.layout import WORD
from ebpfprof.runtimes.erlang.heap.tally import Tally
from ebpfprof.runtimes.erlang.heap.vm import Vm, are_atoms

_REGISTERED_PROCESS = 0x10
_DICTIONARY_SLOTS, _DICTIONARY_DATA = 4, 24
_MOST_SLOTS, _LONGEST_BUCKET = 256, 16
_LIST, _BOXED = 1, 2
_TRIPLE = 3 << 6


def process_owners(vm: Vm, tally: Tally, addresses: I64, rows: Rows) -> I64:
    process, _, name = vm.memory.gather(rows["registration"] + _REGISTERED_PROCESS, "3i8").T
    registered = (process == addresses) & are_atoms(name)
    calls = np.column_stack([rows["module"], rows["function"], rows["arity"] & 0xFF])
    modules = [each for each in np.unique(calls[:, 0]).tolist() if vm.atom(each) == "proc_lib"]
    wrapped = np.flatnonzero(np.isin(calls[:, 0], modules) & ~registered)
    which, noted = _noted_calls(vm, rows["dictionary"][wrapped])
    calls[wrapped[which]] = noted
    calls[registered, 0], calls[registered, 1:] = name[registered], -1
    distinct, places = np.unique(calls, axis=0, return_inverse=True)
    owners = [tally.owner(_name(vm, *call)) for call in distinct.tolist()]
    return np.array(owners, np.int64)[places.reshape(-1)]


def _name(vm: Vm, module: int, function: int, arity: int) -> str:
    if arity < 0:
        return f"process {vm.quoted(module)}"
    if not (vm.atom(module) and vm.atom(function)):
        return "exiting processes"
    return f"processes of {vm.quoted(module)}:{vm.quoted(function)}/{arity}"


def _noted_calls(vm: Vm, dictionaries: I64) -> tuple[I64, I64]:
    """OTP's processes all start in proc_lib, which notes the real call in their dictionaries.

    A slot of a dictionary has a pair of a key and a value, or a list of such pairs.
    """
    memory = vm.memory
    counts = memory.gather(dictionaries + _DICTIONARY_SLOTS, np.uint32).astype(np.int64)
    counts = np.minimum(counts, _MOST_SLOTS)
    which = np.arange(len(counts)).repeat(counts)
    terms = memory.gather(WORD * ranges((dictionaries + _DICTIONARY_DATA) // WORD, counts))
    found = [(which, terms)]
    for _ in range(_LONGEST_BUCKET):
        if not (more := terms & 3 == _LIST).any():
            break
        which, (heads, terms) = which[more], memory.gather(terms[more] - _LIST, "2i8").T
        found.append((which, heads))
    which, terms = map(np.concatenate, zip(*found, strict=True))
    which, terms = which[terms & 3 == _BOXED], terms[terms & 3 == _BOXED]
    _, keys, values = memory.gather(terms - _BOXED, "3i8").T
    atoms = np.unique(keys[are_atoms(keys)]).tolist()
    own = np.isin(keys, [each for each in atoms if vm.atom(each) == "$initial_call"])
    header, module, function, arity = memory.gather(values[own] - _BOXED, "4i8").T
    sane = (header == _TRIPLE) & are_atoms(module) & are_atoms(function)
    return which[own][sane], np.column_stack([module, function, arity >> 4 & 0xFF])[sane]
