"""The parts of the report. A runtime adds its own as `SECTION` in its module `report`."""

from ebpfprof.common.runtimes import all_parts
from ebpfprof.output.report.sections.calls import CallSection
from ebpfprof.output.report.sections.cpu import CpuSection
from ebpfprof.output.report.sections.faults import FaultSection
from ebpfprof.output.report.sections.gc import GcSection
from ebpfprof.output.report.sections.heap import HeapSection
from ebpfprof.output.report.sections.leaks import LeakSection
from ebpfprof.output.report.sections.locks import LockSection
from ebpfprof.output.report.sections.pools import PoolSection
from ebpfprof.output.report.sections.processes import ProcessSection
from ebpfprof.output.report.sections.waits import WaitSection

_GENERAL = [CpuSection, ProcessSection, WaitSection, LockSection, CallSection]
_MEMORY = [LeakSection, GcSection, HeapSection, PoolSection, FaultSection]
_OF_RUNTIMES = [module.SECTION for module in all_parts("report")]
SECTIONS = sorted([*_GENERAL, *_MEMORY, *_OF_RUNTIMES], key=lambda section: section.order)
