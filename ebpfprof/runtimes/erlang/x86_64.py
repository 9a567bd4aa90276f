"""Finds the BEAM's collector and tables. They are static, and a stripped VM has no names for them,
but the functions that it exports lead there."""

from ebpfprof.arch.x86_64.operands import Operands, operands
from ebpfprof.runtimes.erlang import COLLECTOR, LOOKUP
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.sites import FindSites, Sites, checked
from ebpfprof.worker.symbolize.sources import SymbolSources

_CALLERS = ("erts_garbage_collect", "erts_garbage_collect_nobump", "erts_gc_after_bif_call_lhf")
# The scheduler's counters lie far beyond any field of a process.
_SCHEDULER_FIELDS = range(0x2000, 1 << 20)
_FUNCTION_BYTES = 64


class BeamOnX86(Hooks):
    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        """The result has no collector unless the VM's code uses all of the job's `offsets`."""
        sites = job.search(elf, sources)

        def of(name: str) -> Operands:
            found = sources.find(name)
            return operands(elf, found.address, found.size) if found else operands(elf, 0, 0)

        # Their other common callees, which take locks, are small or use none of the offsets.
        for address in set.intersection(*(set(of(name).callees) for name in _CALLERS)):
            candidate = FindSites(
                addresses={COLLECTOR: address}, address_arguments=4, exits=True, early_exits=True
            )
            if (function := candidate.search(elf, sources).function(COLLECTOR)) is None:
                continue
            used = operands(elf, function.address, function.size)
            if used.fields.issuperset(job.offsets[COLLECTOR]):
                sites.functions.append(function)
                if counters := [at for at in used.written_fields if at in _SCHEDULER_FIELDS]:
                    sites.symbols["scheduler_counters"] = min(counters)
                if used.written_variables:
                    sites.symbols["dirty_counters"] = min(used.written_variables)

        lookup = of(LOOKUP)
        search = operands(elf, lookup.callees[0], _FUNCTION_BYTES) if lookup.callees else lookup
        tables = set(search.addresses) - {sites.symbols.get("the_active_code_index")}
        if len(tables) == 1 and checked(LOOKUP) in sites.symbols:
            sites.symbols["module_ranges"] = tables.pop()
        return sites


HOOKS = BeamOnX86()
