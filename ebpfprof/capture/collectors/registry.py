"""Chooses the collectors of a run from their declarations, and imports only those."""

import math
import pkgutil

from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.context import Context
from ebpfprof.capture.settings import Settings
from ebpfprof.common.collector_spec import CollectorSpec, is_on
from ebpfprof.common.collectors import COLLECTORS


def by_priority() -> list[CollectorSpec]:
    return sorted(COLLECTORS, key=lambda spec: (spec.priority or math.inf, spec.name))


def is_needed(spec: CollectorSpec, settings: Settings) -> bool:
    flags = filter(None, (spec.flag, spec.also_runs_with))
    return spec.flag is None or any(is_on(settings[flag]) for flag in flags)


def recorded_profiles(settings: Settings) -> list[str]:
    specs = (spec for spec in by_priority() if spec.flag is None or is_on(settings[spec.flag]))
    listed = (profile for spec in specs if not spec.adds_profiles for profile in spec.profiles)
    return list({profile.name: None for profile in listed})


def create(spec: CollectorSpec, context: Context) -> Collector:
    collector_class: type[Collector] = pkgutil.resolve_name(f"{__package__}.{spec.implementation}")
    return collector_class(context)
