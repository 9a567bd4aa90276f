"""Demangles OCaml's names, and finds the layout of a program's domain state."""

import re

from ebpfprof.runtimes.ocaml import DOMAIN_FIELD
from ebpfprof.worker.elf.file import ElfFile, string_at
from ebpfprof.worker.elf.records import SHN_ABS, SYMBOL, records
from ebpfprof.worker.hooks import Hooks
from ebpfprof.worker.jobs.sites import FindSites, Sites
from ebpfprof.worker.symbolize.sources import SymbolSources

_MAX_FIELDS = 4096
_STAMP = re.compile(r"_\d+(?:_\d+_code)?$")


class OCamlHooks(Hooks):
    def demangle(self, symbol: str) -> str | None:
        return _demangle(symbol[4:]) if symbol.startswith("caml") else None

    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        """The runtime's assembly leaves each field's index behind, as an absolute symbol."""
        sites = job.search(elf, sources)
        table, strings = map(elf.section_header, (".symtab", ".strtab"))
        if table and strings:
            symbols, names = records(elf.contents(table), SYMBOL), elf.contents(strings)
            small = (symbols["section"] == SHN_ABS) & (symbols["address"] < _MAX_FIELDS)
            local = symbols[small & (symbols["info"] == 0)][:_MAX_FIELDS]
            for start, index in local[["name", "address"]].tolist():
                name = string_at(names, start, 80)
                if name.startswith(DOMAIN_FIELD):
                    sites.symbols[name] = index
        return sites


HOOKS = OCamlHooks()


def _demangle(symbol: str) -> str | None:
    """The separator is `__` until OCaml 5.0, then `.`, and `$` on some systems and from 5.4."""
    module, separator, function = symbol.partition(".")
    if not separator:
        module, separator, function = symbol.partition("$")
        if not (separator and module.rpartition("__")[2][:1].isupper()):
            module, separator, function = _split_ocaml_4(symbol)
    if not (module[:1].isupper() and function):
        return None
    escape = r"\$\$([2-7][0-9a-f])" if separator == "$" else r"\$([2-7][0-9a-f])"
    name = f"{module.replace('__', '.')}.{_STAMP.sub('', function) or function}"
    return re.sub(escape, lambda match: chr(int(match[1], 16)), name)


def _split_ocaml_4(name: str) -> tuple[str, str, str]:
    """A function's own name may hold `__` too, so the module ends with the last capital part."""
    parts = name.split("__")
    count = max((n for n, part in enumerate(parts[:-1], 1) if part[:1].isupper()), default=0)
    return "__".join(parts[:count]), "__", "__".join(parts[count:])
