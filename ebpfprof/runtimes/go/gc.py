"""Go's collector. Only function entries are probed, because Go moves its stacks.

A collection stops the world twice, and once more each time that marking proves unfinished.
"""

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan
from ebpfprof.capture.runtimes.gc.values import argument, recall
from ebpfprof.runtimes.go import TOTAL_ALLOCATED
from ebpfprof.worker.jobs.sites import FindSites

_STOP, _RESTART = "runtime.stopTheWorldWithSema", "runtime.startTheWorldWithSema"
# Of all the goroutines that call gcStart, only the one that starts the cycle gets this far.
_STARTED = "runtime.gcBgMarkStartWorkers"
_FIRST_PAUSE, _SECOND_PAUSE = "runtime.finishsweep_m", "runtime.gcMarkTermination"
_MARKED = "runtime.(*gcControllerState).resetLive"
_SPAN_TAKEN = "runtime.(*gcControllerState).update"

# From gcControllerState in runtime/mgcpacer.go, counted from totalAlloc.
_HEAP_IN_USE, _HEAP_FREE = -24, -8
_OLDEST, _FIRST_WITH_REASONS, _NEWEST_LAYOUT = 19, 21, 26
_MARK_TERMINATION = 1  # stwReason in runtime/proc.go


class GoGc(Observer):
    remedy = f"build it with Go 1.{_OLDEST} or later, without obfuscation"

    def search(self) -> FindSites:
        phases = dict.fromkeys((_STARTED, _FIRST_PAUSE, _SECOND_PAUSE), 0)
        arguments = {_STOP: 1, _RESTART: 1, _MARKED: 2, _SPAN_TAKEN: 2}
        return FindSites(runtime="go", functions=phases | arguments)

    def plan(self, at: Locator) -> Plan:
        release = int((self.build.version or "1.0").split(".")[1])
        at.require(release >= _OLDEST, "its version is too old or unknown")
        # The world is also stopped for other purposes, such as runtime.ReadMemStats.
        collected, collects = recall("collected"), events.remember("collected", 1)
        # An attempt to end marking shows in the stop's reason or, in old versions, the restart's.
        given, has_reasons = argument(0) & 0xFF, release >= _FIRST_WITH_REASONS
        stops = events.remember("collected", given.equals(_MARK_TERMINATION) if has_reasons else 0)
        collected = collected if has_reasons else collected | given
        restart = at.entry(_RESTART)
        points = [
            at.entry(_STARTED).emits(events.trigger(keep=True)),
            at.entry(_STOP).emits(events.stop(scope=events.SHARED), stops),
            at.entry(_FIRST_PAUSE).emits(collects),
            at.entry(_SECOND_PAUSE).emits(events.start(0), collects),
            restart.emits(events.resume(scope=events.SHARED), when=collected),
            restart.emits(events.cancel(scope=events.SHARED), when=collected.equals(0)),
        ]
        if at.has(_MARKED):
            points.append(at.entry(_MARKED).emits(events.heap(live=argument(1))))
        if at.has(TOTAL_ALLOCATED):
            total = at.symbol(TOTAL_ALLOCATED)
            points.append(restart.emits(events.total(total.load())))
            if release <= _NEWEST_LAYOUT:
                size = total.load(_HEAP_IN_USE) + total.load(_HEAP_FREE)
                points.append(restart.emits(events.heap(size)))
        if at.has(_SPAN_TAKEN):
            # The span's free room, which is negative when a processor gives its spans back.
            taken, room = at.entry(_SPAN_TAKEN), argument(1)
            points.append(taken.emits(events.allocate(room), when=room > 0, hot=True))
        return Plan(("full",), points)


OBSERVER = GoGc
