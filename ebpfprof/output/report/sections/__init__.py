"""The parts of the report. Each module here defines `SECTION`, a subclass of `Section`."""

import importlib
import pkgutil

from ebpfprof.output.report.section import Section

# Found at import, since the server cannot read the installation once it has dropped privileges.
SECTIONS: list[type[Section]] = sorted(
    (
        importlib.import_module(f"{__name__}.{m.name}").SECTION
        for m in pkgutil.iter_modules(__path__)
    ),
    key=lambda section: section.order,
)
