"""What was recorded, and how far it can be trusted."""

from ebpfprof.common.collectors import option_for, switches
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.documents.gaps import ranges
from ebpfprof.output.dashboard.documents.progress import extent
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.output.report import Report
from ebpfprof.recording.model import PROFILES
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    run, report = recording.run, Report(recording)
    collected = {profile.name: profile for profile in recording.profiles()}
    return {
        "file": recording.path.name,
        "command": run.command,
        "host": run.host,
        "settings": run.settings,
        "started_unix_s": run.started_unix_ns / SECOND,
        **extent(recording),
        "profiles": [
            {
                **profile._asdict(),
                "option": option_for(name),
                "collected": name in collected,
                "gaps": ranges(recording.gaps_in(selection._replace(profile=name))),
            }
            for name, profile in (PROFILES | collected).items()
        ],
        "switches": switches(),
        "has_interpreter": has_interpreter(recording),
        "trust": " · ".join(report.trust()),
        "notices": report.notices(),
    }


def has_interpreter(recording: Recording) -> bool:
    return any(module.kind == "interpreter" for module, _ in recording.modules())


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    return [{}]
