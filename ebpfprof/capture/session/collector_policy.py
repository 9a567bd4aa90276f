"""Which collectors each process of a system-wide run gets."""

import os
import struct
import time
import weakref
from collections import deque
from pathlib import Path

from ebpfprof.capture.collectors import registry
from ebpfprof.capture.collectors.collector import Collector
from ebpfprof.capture.collectors.rules import ruling
from ebpfprof.capture.context import Context
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.session.system import SystemTargets
from ebpfprof.capture.sink import as_text
from ebpfprof.common.collectors import KEPT_CHANGES, default_switches
from ebpfprof.recording.facts import Birth, SwitchHistory
from ebpfprof.recording.model import Switch

_REVIEW_NS = 10 * 10**9


class CollectorPolicy(Collector):
    """Labels each sampled process, and decides which collectors it gets."""

    name = "switchboard"

    def __init__(self, context: Context, system: SystemTargets, requests: deque[Switch]) -> None:
        super().__init__(context)
        self._system, self._requests = system, requests
        self._processes = context.bpf.core.maps["processes"]
        self._defaults = default_switches(context.settings.stored())
        self._changes: dict[Image, dict[str, list[tuple[int, bool]]]] = {}
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._newcomers: set[Image] = set()
        self._identified: weakref.WeakSet[Image] = weakref.WeakSet()
        self._outside: set[int] = set()
        self._reviewed_at = time.monotonic_ns()
        self._switch_of: dict[str, str] = {}
        self._profiles: dict[str, list[str]] = {}
        if system.in_cgroup and system.cgroups.folder:
            folder = os.open(system.cgroups.folder, os.O_RDONLY | os.O_DIRECTORY)
            context.bpf.core.maps["profiled_cgroup"].put(bytes(4), struct.pack("i", folder))
            os.close(folder)

    def collectors(self) -> list[Collector]:
        """Itself, and then the others. One that is off loads nothing until a process wants it."""
        settings = self.context.settings
        context = self.context.switchable(settings.with_switches_on(), self._wants)
        self.context.may_read = self._may_read
        made: list[Collector] = [self]
        for spec in registry.by_priority():
            if spec.flag and spec.switchable:
                switch = self._switch_of[spec.name] = spec.flag.name
                self._profiles.setdefault(switch, []).extend(each.name for each in spec.profiles)
                made.append(registry.create(spec, context))
            elif registry.is_needed(spec, settings):
                made.append(registry.create(spec, self.context))
        return made

    def image_changed(self, image: Image) -> None:
        if image.end is None or not image.labels:
            self._label(image)
        if image.end is None:
            for switch in self._profiles:
                self._note(image, switch, self._is_on(switch, image))
            if image not in self._identified:
                self._newcomers.add(image)
        else:
            self._changes.pop(image, None)

    def poll(self, now: int) -> None:
        images = self.context.images
        while self._requests:
            switch = self._requests.popleft()
            if (image := images.current(switch.pid)) and image.id == switch.process:
                self._system.set_switch(image.pid, switch.collector, switch.on)
                images.touch(image)

    def tick(self, now: int) -> None:
        self._identify()
        if now - self._reviewed_at < _REVIEW_NS:
            return
        self._reviewed_at = now
        system, images = self._system, self.context.images
        running = [image for image in images if image.end is None]
        was_outside = self._outside
        if system.in_cgroup:
            self._outside = {image.pid for image in running} - system.cgroups.members()
        moved = was_outside ^ self._outside
        for image in running:
            if self._label(image) or image.pid in moved:
                images.touch(image)
        system.forget_exited()
        # Samples that were dropped leave entries that no image accounts for.
        for pid in map(int, self._processes):
            if not images.knows(pid):
                self.context.processes.forget(pid, now - _REVIEW_NS)

    def _identify(self) -> None:
        """Records what tells a process, in a later run, from another that has got its PID."""
        sink = self.context.sink
        for image in self._newcomers:
            if image.end is None and (ticks := procfs.stat(image.pid).start_ticks):
                process = sink.process_id(image)
                sink.emit(Birth(process, f"{self._boot} {ticks}").record(process))
                self._identified.add(image)
        self._newcomers.clear()

    def _wants(self, collector: str, image: Image) -> bool:
        return self._is_on(self._switch_of[collector], image)

    def _is_on(self, switch: str, image: Image) -> bool:
        if image.pid in self._outside or self._is_ours(image.pid):
            return False
        if (chosen := self._system.switches_of(image.pid).get(switch)) is not None:
            return chosen
        ruled = ruling(self._system.rules, switch, {**image.labels, "name": image.name})
        return self._defaults[switch] if ruled is None else ruled

    def _may_read(self, image: Image) -> bool:
        inside = not self._system.in_cgroup or image.pid in self._system.cgroups.members()
        return inside and not self._is_ours(image.pid)

    def _is_ours(self, pid: int) -> bool:
        """We are sampled like anybody else, but probes must not slow what times them."""
        ours = {os.getpid(), self.context.worker.pid} - {0, None}
        return pid in ours or procfs.stat(pid).parent in ours

    def _label(self, image: Image) -> bool:
        """By the cgroup in which it was last sampled. Says whether that is a new one."""
        entry = self._processes.get(image.pid)
        found = {} if entry is None else self._system.cgroups.labels(*entry["cgroups"].tolist())
        if changed := image.relabel({key: as_text(value) for key, value in found.items()}):
            self.context.sink.update(image)
        return changed

    def _note(self, image: Image, switch: str, on: bool) -> None:
        changes = self._changes.get(image, {}).get(switch, [])
        if on == (changes[-1][1] if changes else self._defaults[switch]):
            return
        sink = self.context.sink
        changes = [*changes, (sink.since_start(time.monotonic_ns()), on)][-KEPT_CHANGES:]
        self._changes.setdefault(image, {})[switch] = changes
        process = sink.process_id(image)
        sink.emit(SwitchHistory(process, switch, changes).record(process, switch))
        if on:
            sink.add_profiles(self._profiles[switch])
