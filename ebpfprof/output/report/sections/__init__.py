"""The parts of the report. Each module here defines `SECTION`, a subclass of `Section`."""

import importlib
import pkgutil

from ebpfprof.common.runtimes import all_parts
from ebpfprof.output.report.section import Section

# Found at import, since the server cannot read the installation once it has dropped privileges.
_MODULES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
SECTIONS: list[type[Section]] = sorted(
    (module.SECTION for module in [*_MODULES, *all_parts("report")]), key=lambda each: each.order
)
