"""Keeps the kernel's unwinder supplied, and carries what it finds to the sink."""

import os
import struct
import time
from collections.abc import Mapping, Sequence

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.kernel.sideband import Sideband
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.process.images import Image, Images
from ebpfprof.capture.process.loader import predict_binaries, predict_launch
from ebpfprof.capture.sink import RecordSink
from ebpfprof.capture.stacks.events import EventQueue
from ebpfprof.capture.stacks.frames import Stack, StackTable
from ebpfprof.capture.stacks.layouts import Layouts
from ebpfprof.capture.stacks.modules import Modules
from ebpfprof.capture.stacks.replay import Replays
from ebpfprof.capture.stacks.tables import Tables
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import UnwindStatus
from ebpfprof.worker.client import Worker

_STACK_HEADER = struct.Struct("<QQIHBx")  # struct stack: key, time, pid, depth, ending
_RELEASE_BINARIES_NS = 10 * SECOND
_UNHEARD_NS = SECOND // 10
"""News of a younger process may still be on its way."""
# A host runs the same short programs again and again.
_RELEASE_SYSTEM_BINARIES_NS = 120 * SECOND
# A turn of the main loop takes time for each binary, and each binary has several jobs. So with many
# binaries, a turn takes the replies of as many more jobs.
_LONG_BACKLOG = 256
_DRAIN_SECONDS = 50e-6
_MAX_DRAIN_SECONDS = 0.25


class Unwinder:
    def __init__(
        self, core: BpfObject, sink: RecordSink, worker: Worker, system_wide: bool = False
    ) -> None:
        self.system_wide = system_wide
        self._core, self._sink, self._worker = core, sink, worker
        core.programs["learn_namespace"].run()
        self._links = [
            core.programs[program].attach_to_tracepoint(tracepoint)
            for program, tracepoint in (
                ("follow_fork", "sched_process_fork"),
                ("follow_exec", "sched_process_exec"),
            )
        ]
        self._rings = {
            name: Ring(core.maps[name]) for name in ("events", "stacks", "waiting_walks")
        }
        self.sideband = Sideband()
        self.binaries = Binaries()
        self.images = Images(self.sideband, self.binaries)
        self.tables = Tables(core.maps["tables"], worker)
        self.modules = Modules(sink, self.binaries, worker, core.maps["sent_stacks"])
        self.events = EventQueue(core, sink, self.images)
        self.stacks = StackTable(sink, self.modules)
        self.layouts = Layouts(core)
        self._replays = Replays(core, self.images, self.layouts, self.activate, self.stacks.add)
        self.deferred_walks = 0
        self._page_bytes = core.types.struct("stack_page").itemsize
        self._active: set[Image] = set()
        self._commands: set[int] = set()
        self._unpublished: set[Image] = set()
        self._released_at = self._caught_up_at = time.monotonic_ns()

    @property
    def fds(self) -> list[int]:
        """`poll` has work when one of these is readable."""
        rings = [ring.fd for ring in self._rings.values()]
        return [*rings, self.sideband.fileno(), self._worker.fileno()]

    def follow(self, pid: int) -> Image:
        """Makes a running process a target, and with it all that it starts."""
        self._core.maps["processes"].put(pid, (time.monotonic_ns(), 0, 0, 0, 0))
        image = self.images.adopt(pid, time.monotonic_ns())
        self.activate(image)
        return image

    def follow_from_exec(
        self,
        pid: int,
        program: str,
        environment: Mapping[bytes, bytes],
        arguments: Sequence[str] = (),
    ) -> None:
        """For our own child, which becomes a target when it starts its command."""
        self._core.maps["processes"].put(pid, (0, 0, 0, 0, 0))
        image = self.images.expect(pid, time.monotonic_ns())
        launch = predict_launch(program, arguments, environment)
        image.expected = predict_binaries(launch, self.binaries, self._worker)
        image.expected_settings = launch.settings
        # Whatever is loaded in advance spares the first samples their copy of the stack.
        for binary in image.expected:
            self.tables.request(binary)
        self._commands.add(pid)

    def activate(self, image: Image) -> None:
        """Loads its tables and keeps its layout current. An idle process needs neither."""
        if image not in self._active:
            self._active.add(image)
            self._changed(image)

    def republish(self, image: Image) -> None:
        """Gives the kernel the image's layout at once, even if it is idle."""
        if image.end is None:
            self.layouts.publish(image, self._caught_up_at)

    def poll(self) -> list[Image]:
        """Returns the images that began, changed or ended."""
        # Each is read before the things that it depends on, which are written earlier.
        self.events.add(events := self._rings["events"].read_array(self.events.dtype))
        stacks, walks = self._rings["stacks"].read(), self._rings["waiting_walks"].read()
        now = self._caught_up_at = time.monotonic_ns()
        self.images.catch_up(now)
        if self.images.dormant and not self.system_wide:
            # One may have replaced code under the layout that it inherited.
            self.images.wake(set(events["pid"].tolist()), now)
        self.deferred_walks += sum(len(record) != self._page_bytes for record in walks)
        changed = self._take_changed()

        swamped = self._worker.backlog + len(self.tables.loading) > _LONG_BACKLOG
        seconds = min(len(self.binaries.by_id) * _DRAIN_SECONDS, _MAX_DRAIN_SECONDS)
        self._worker.drain(seconds if swamped else 0)
        ready = self.tables.take_newly_ready()
        if ready:
            self.layouts.tables_changed()
            fresh = set(ready)
            self._unpublished |= {i for i in self._active if not fresh.isdisjoint(i.space.binaries)}
        self._replays.receive(walks, now)
        # First, because every sample until then is one more walk to replay.
        self._publish(now)
        for binary in ready:
            self._replays.retry(binary, now)
        self._replays.advance(now)
        for record in stacks:
            key, at, pid, _, ending = _STACK_HEADER.unpack_from(record)
            image = self.images.at(pid, at, now)
            if ending == UnwindStatus.UNKNOWN_MAPPING:  # and there was no room to defer it
                self.activate(image)
            self.stacks.add(Stack(key, ending, record[_STACK_HEADER.size :], image))
        changed += self._take_changed()
        self._publish(now)
        self.tables.build_next(self._replays.awaited)
        return changed

    def flush(self, now: int, last: bool = False) -> None:
        """Sends what has been read."""
        self.stacks.flush()
        if self.images.missed:
            self.images.missed = False
            self._find_unheard_of(now)
            self._sink.notice(
                "sideband",
                "The profiler missed reports of forks, execs and mappings, so short processes may "
                "lack stacks. Either a CPU came online, or it fell behind and needs more CPU.",
            )
        # Behind a record that is still being written may lie the stack of an event that we have.
        if self._rings["stacks"].caught_up and self._rings["waiting_walks"].caught_up:
            self.events.flush(self._replays.waiting_keys, now)
        self.modules.ask_for_names(None if last else now)

    def tidy(self, now: int) -> None:
        """Lets go of what no sample can need any more. Call it after `flush`."""
        self.sideband.follow_new_cpus(now)
        self._forget_dormant(now)
        waiting = self._replays.images
        for image in self.images.forget_the_past(now, waiting):
            self._active.discard(image)
            for keeper in (self.stacks, self.modules):
                keeper.forget_image(image)
            self._sink.forget(image)
            if not procfs.live_threads(image.pid):
                self._core.programs["forget_process"].run(image.pid, now)
        self.layouts.sweep()
        self._replays.drop_orphans()
        interval = _RELEASE_SYSTEM_BINARIES_NS if self.system_wide else _RELEASE_BINARIES_NS
        if now - self._released_at > interval:
            self._released_at = now
            self._release_binaries()

    @property
    def unfinished(self) -> bool:
        return bool(self._replays.waiting_keys or self.modules.awaiting_names)

    def give_up_waiting(self, now: int) -> None:
        self._replays.give_up(now)

    def detach(self) -> None:
        """From now on nothing of ours runs in the targets."""
        while self._links:
            os.close(self._links.pop())
        self.sideband.unfollow()

    def _forget_dormant(self, now: int) -> None:
        ended = self.images.dormant.expire(now) if self.images.dormant else []
        # In a system-wide run only those that were sampled have an entry.
        for pid, end in () if self.system_wide else ended:
            self._core.programs["forget_process"].run(pid, end)

    def _find_unheard_of(self, now: int) -> None:
        """The kernel knows the targets whose forks we have missed."""
        backlogs = self.images.dormant.backlogs if self.images.dormant else {}
        for pid in () if self.system_wide else map(int, self._core.maps["processes"]):
            if self.images.knows(pid) or pid in backlogs:
                continue
            if not procfs.live_threads(pid):
                self._core.programs["forget_process"].run(pid, now)
            elif (age := procfs.age_nanoseconds(pid)) and age > _UNHEARD_NS:
                self.images.adopt(pid, now)

    def _take_changed(self) -> list[Image]:
        changed = self.images.take_changed()
        for image in changed:
            self._sink.update(image)
            if image.end is not None:
                self.modules.hurry(image)
            # A child may be using its parent's layout without our knowing.
            if image.misleading_since is not None or image.pid in self._commands:
                self._active.add(image)
            if image in self._active:
                self._changed(image)
            elif self.layouts.is_published(image):
                self._unpublished.add(image)
        return changed

    def _changed(self, image: Image) -> None:
        self._unpublished.add(image)
        for space in image.spaces:
            for binary in space.binaries:
                self.tables.request(binary)

    def _publish(self, as_of: int) -> None:
        for image in self._unpublished:
            if image.end is None:
                self.layouts.publish(image, as_of)
            else:
                self.layouts.withdraw(image)
            if image.misleading_since is not None:
                until = image.end or time.monotonic_ns()
                self.events.distrust(image.pid, image.misleading_since, until)
                image.misleading_since = None
        self._unpublished.clear()

    def _release_binaries(self) -> None:
        used = {b for image in self.images for space in image.spaces for b in space.binaries}
        used |= {binary for image in self.images for binary in image.expected}
        used |= self.tables.loading
        unnamed = self.modules.awaiting_names
        used |= {b for b in self.binaries.by_id.values() if b.id in unnamed}
        for binary in self.binaries.release_except(used):
            self.tables.evict(binary)
            self.stacks.forget_module(binary.id)
            self.modules.forget_module(binary.id)
