"""Keeps the kernel's unwinder supplied, and carries what it finds to the sink."""

import time
from typing import TYPE_CHECKING

from ebpfprof.capture.kernel.bpf import ALL_WALKERS
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.stacks.frames import Stack
from ebpfprof.capture.stacks.replay import Replays
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import UnwindStatus

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context

_RELEASE_BINARIES_NS = 10 * SECOND
# A host runs the same short programs again and again.
_RELEASE_SYSTEM_BINARIES_NS = 120 * SECOND
# A turn of the main loop takes time for each binary, and each binary has several jobs. So with many
# binaries, a turn takes the replies of as many more jobs.
_LONG_BACKLOG = 256
_DRAIN_SECONDS = 50e-6
_MAX_DRAIN_SECONDS = 0.25


class Unwinder:
    def __init__(self, context: "Context") -> None:
        core = context.bpf.core
        self._sink, self._worker = context.sink, context.worker
        self._system_wide = context.system_wide
        self._processes, self._images = context.processes, context.images
        self._binaries, self._modules = context.binaries, context.modules
        self._tables, self._layouts = context.tables, context.layouts
        self._stacks, self._events = context.stacks, context.events
        self._rings = {
            name: Ring(core.maps[name]) for name in ("events", "stacks", "waiting_walks")
        }
        self._replays = Replays(
            context.bpf, self._images, self._layouts, self.activate, self._stacks.add
        )
        self._bpf, self._started = context.bpf, False
        self.deferred_walks = 0
        self._page_bytes = core.types.struct("stack_page").itemsize
        self._stack_header = core.types.unpacker("stack", "key", "time", "pid", "ending")
        self._frames_offset = core.types.offset("stack", "frames")
        self._not_a_stack = core.types.enum("special_ending")["NOT_A_STACK"]
        self._active: set[Image] = set()
        self._unpublished: set[Image] = set()
        self._released_at = self._caught_up_at = time.monotonic_ns()

    @property
    def fds(self) -> list[int]:
        """`poll` has work when one of these is readable."""
        rings = [ring.fd for ring in self._rings.values()]
        return [*rings, self._processes.sideband.fileno(), self._worker.fileno()]

    def start(self, runtimes_known: bool) -> None:
        """Loads the walkers that the targets need, if that is still to do."""
        self._bpf.require_walkers(self._layouts.walkers if runtimes_known else ALL_WALKERS)
        self._started = True

    def activate(self, image: Image) -> None:
        """Loads its tables and keeps its layout current. An idle process needs neither."""
        if image not in self._active:
            self._active.add(image)
            self._changed(image)

    def republish(self, image: Image) -> None:
        """Gives the kernel the image's layout at once, even if it is idle."""
        if image.end is None:
            self._layouts.publish(image, self._caught_up_at)

    def poll(self) -> list[Image]:
        """Returns the images that began, changed or ended."""
        # Each is read before the things that it depends on, which are written earlier.
        self._events.add(events := self._rings["events"].read_array(self._events.dtype))
        stacks, walks = self._rings["stacks"].read(), self._rings["waiting_walks"].read()
        now = self._caught_up_at = time.monotonic_ns()
        self._images.catch_up(now)
        if self._images.deferred.backlogs and not self._system_wide:
            # One may have replaced code under the layout that it inherited.
            self._images.wake(set(events["pid"].tolist()), now)
        self.deferred_walks += sum(len(record) != self._page_bytes for record in walks)
        changed = self._take_changed()

        swamped = self._worker.backlog + len(self._tables.loading) > _LONG_BACKLOG
        seconds = min(len(self._binaries.by_id) * _DRAIN_SECONDS, _MAX_DRAIN_SECONDS)
        self._worker.drain(seconds if swamped else 0)
        ready = self._tables.take_newly_ready()
        if ready:
            self._layouts.tables_changed()
            fresh = set(ready)
            self._unpublished |= {i for i in self._active if not fresh.isdisjoint(i.space.binaries)}
        self._replays.receive(walks, now)
        # First, because every sample until then is one more walk to replay.
        self._publish(now)
        for binary in ready:
            self._replays.retry(binary, now)
        self._replays.advance(now)
        for record in stacks:
            key, at, pid, ending = self._stack_header.unpack_from(record)
            image = self._images.at(pid, at, now)
            if ending == self._not_a_stack:
                self._modules.code.receive(image, record)
                continue
            if ending == UnwindStatus.UNKNOWN_MAPPING:  # and there was no room to defer it
                self.activate(image)
            self._stacks.add(Stack(key, ending, record[self._frames_offset :], image))
        changed += self._take_changed()
        self._publish(now)
        self._tables.build_next(self._replays.awaited)
        # After the layouts, by which the kernel marks the stacks that lack a walker meanwhile.
        if self._started:
            self._bpf.require_walkers(self._layouts.walkers)
        return changed

    def flush(self, now: int, last: bool = False) -> None:
        """Sends what has been read."""
        self._stacks.flush()
        self._processes.recover_missed(now)
        # Behind a record that is still being written may lie the stack of an event that we have.
        if self._rings["stacks"].caught_up and self._rings["waiting_walks"].caught_up:
            self._events.flush(self._replays.waiting_keys, now)
        self._modules.ask_for_names(None if last else now)

    def tidy(self, now: int) -> None:
        """Lets go of what no sample can need any more. Call it after `flush`."""
        for image in self._processes.expire(now, self._replays.images):
            self._active.discard(image)
            for keeper in (self._stacks, self._modules):
                keeper.forget_image(image)
        self._layouts.sweep()
        self._replays.drop_orphans()
        interval = _RELEASE_SYSTEM_BINARIES_NS if self._system_wide else _RELEASE_BINARIES_NS
        if now - self._released_at > interval:
            self._released_at = now
            self._release_binaries()

    @property
    def unfinished(self) -> bool:
        return bool(self._replays.waiting_keys or self._modules.awaiting_names)

    def give_up_waiting(self, now: int) -> None:
        self._replays.give_up(now)

    def _take_changed(self) -> list[Image]:
        changed = self._images.take_changed()
        for image in changed:
            self._sink.update(image)
            if image.end is not None:
                self._modules.hurry(image)
            # A child may be using its parent's layout without our knowing.
            if image.stale_since is not None or self._processes.was_requested(image):
                self._active.add(image)
            if image in self._active:
                self._changed(image)
            elif self._layouts.is_published(image):
                self._unpublished.add(image)
        return changed

    def _changed(self, image: Image) -> None:
        self._unpublished.add(image)
        # Whatever is loaded in advance spares the first samples their copy of the stack.
        for binary in image.expected:
            self._tables.request(binary)
        for space in image.spaces:
            for binary in space.binaries:
                self._tables.request(binary)

    def _publish(self, as_of: int) -> None:
        for image in self._unpublished:
            if image.end is None:
                self._layouts.publish(image, as_of)
            else:
                self._layouts.withdraw(image)
            if (since := image.take_stale_since()) is not None:
                self._events.distrust(image.pid, since, image.end or time.monotonic_ns())
        self._unpublished.clear()

    def _release_binaries(self) -> None:
        used = {b for image in self._images for space in image.spaces for b in space.binaries}
        used |= {binary for image in self._images for binary in image.expected}
        used |= self._tables.loading
        unnamed = self._modules.awaiting_names
        used |= {b for b in self._binaries.by_id.values() if b.id in unnamed}
        for binary in self._binaries.release_except(used):
            self._tables.evict(binary)
            self._layouts.remove_walkers(binary)
            self._stacks.forget_module(binary.id)
            self._modules.forget_module(binary.id)
