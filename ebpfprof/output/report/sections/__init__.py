"""The report's parts, in order. A runtime adds its own as `SECTION` in its module `report`."""

from ebpfprof.common.runtimes import all_parts
from ebpfprof.output.report.sections.calls import CallSection
from ebpfprof.output.report.sections.cpu import CpuSection
from ebpfprof.output.report.sections.exits import ExitSection
from ebpfprof.output.report.sections.faults import FaultSection
from ebpfprof.output.report.sections.gc import GcSection
from ebpfprof.output.report.sections.heap import HeapSection
from ebpfprof.output.report.sections.leaks import LeakSection
from ebpfprof.output.report.sections.locks import LockSection
from ebpfprof.output.report.sections.memory import MemorySection
from ebpfprof.output.report.sections.pools import PoolSection
from ebpfprof.output.report.sections.processes import ProcessSection
from ebpfprof.output.report.sections.waits import WaitSection

_TIME = [CpuSection, ProcessSection, WaitSection, LockSection]
_OF_RUNTIMES = [module.SECTION for module in all_parts("report")]
_MEMORY = [
    LeakSection,
    MemorySection,
    GcSection,
    *_OF_RUNTIMES,
    HeapSection,
    PoolSection,
    FaultSection,
]
SECTIONS = [*_TIME, *_MEMORY, CallSection, ExitSection]
