"""Finds the runtimes in each target, and calls their drivers.

The worker searches each binary once, however many processes map it. A binary with a runtime
becomes a `Build`. Once its driver has loaded that, each process that maps it gets an `Instance`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.runtimes.driver import Build, Driver, Instance, Unsupported
from ebpfprof.capture.runtimes.jit import JitDriver
from ebpfprof.common.runtimes import Runtime, all_runtimes
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.detect_runtimes import DetectRuntimes, Evidence

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context


class Runtimes:
    def __init__(self, context: "Context") -> None:
        self._context = context
        self._job = DetectRuntimes({name: each.signature for name, each in all_runtimes().items()})
        self._drivers: dict[str, Driver] = {}
        self._searching: set[Binary] = set()
        self._builds: dict[Binary, list[Build]] = {}
        self._loading: list[Build] = []
        self._instances: dict[Image, dict[str, Instance]] = {}
        self._pending: set[Image] = set()
        """The images that map a binary which is still being searched or loaded."""
        self.on_build: list[Callable[[Build], None]] = []
        """Called for each new build; under `run`, for the command's before it starts."""

    @property
    def settled(self) -> bool:
        return not (self._searching or self._loading)

    @property
    def images(self) -> list[Image]:
        """The images that have a runtime."""
        return list(self._instances)

    def knows(self, binaries: list[Binary]) -> bool:
        """Whether `on_build` was called for all builds in them. Starts the missing searches."""
        for binary in binaries:
            self._search(binary)
        loading = (build.binary for build in self._loading)
        return self._searching.union(loading).isdisjoint(binaries)

    def of(self, image: Image) -> list[Instance]:
        return list(self._instances.get(image, {}).values())

    def image_changed(self, image: Image) -> None:
        for binary in (*image.space.binaries, *image.expected):
            self._search(binary)
        self._pending.add(image)
        self._add_instances(image)

    def poll(self) -> None:
        """Announces loaded builds, and searches new binaries while their unwind tables load."""
        for binary in self._context.tables.loading:
            self._search(binary)
        for build in list(self._loading):
            if self._drivers[build.runtime.name].is_loading(build):
                continue
            self._loading.remove(build)
            for listener in self.on_build:
                with self._isolated(build.runtime):
                    listener(build)
        for image in list(self._pending):
            self._add_instances(image)

    def tick(self, now: int) -> None:
        for driver in self._drivers.values():
            with self._isolated(driver.runtime):
                driver.tick(now)
        for image in self._instances.keys() - set(self._context.images):
            for name, instance in self._instances.pop(image).items():
                with self._isolated(instance.build.runtime):
                    self._drivers[name].end(instance)
        self._builds = {b: builds for b, builds in self._builds.items() if b.fd is not None}

    def _search(self, binary: Binary) -> None:
        if binary.fd is None or binary.path == VDSO:
            return
        if binary not in self._builds and binary not in self._searching:
            self._searching.add(binary)
            self._context.worker.submit(self._job, [binary.fd], partial(self._add_builds, binary))

    def _add_builds(self, binary: Binary, reply: dict[str, Evidence] | Failure) -> None:
        self._searching.discard(binary)
        self._builds[binary] = []
        if isinstance(reply, Failure):
            after = f" could not be searched for a language runtime: {reply.reason}."
            self._context.sink.notice_about(binary.name, f"runtimes.{reply.reason}", "", after)
            reply = {}
        for name, evidence in reply.items():
            runtime = all_runtimes()[name]
            with self._isolated(runtime):
                driver = self._driver(runtime)
                build = Build(runtime, binary, evidence, driver.version(evidence))
                try:
                    driver.load(build)
                except Unsupported as why:
                    driver.refuse(build, str(why))
                self._builds[binary].append(build)
                self._loading.append(build)
        if self._builds[binary] or self.settled:
            self.poll()

    def _driver(self, runtime: Runtime) -> Driver:
        if runtime.name not in self._drivers:
            part = runtime.part("driver")
            plain = Driver if runtime.perf_map_rewrites is None else JitDriver
            self._drivers[runtime.name] = (part.DRIVER if part else plain)(runtime, self._context)
        return self._drivers[runtime.name]

    def _add_instances(self, image: Image) -> None:
        binaries = image.space.binaries
        builds = [build for binary in binaries for build in self._builds.get(binary, ())]
        for build in builds:
            known = self._instances.get(image, {})
            if build not in self._loading and build.runtime.name not in known:
                self._begin(build, image)
        if self._searching.isdisjoint(binaries) and not any(b in self._loading for b in builds):
            self._pending.discard(image)

    def _begin(self, build: Build, image: Image) -> None:
        instance = Instance(build, image, self._record)
        instance.set_problem("frames", build.problem)
        self._instances.setdefault(image, {})[build.runtime.name] = instance
        with self._isolated(build.runtime):
            self._drivers[build.runtime.name].begin(instance)
        self._record(instance)

    def _record(self, instance: Instance) -> None:
        runtime, sink = instance.build.runtime, self._context.sink
        process = sink.process_id(instance.image)
        pid, version, problems = instance.image.pid, instance.build.version, instance.problems
        fact = DetectedRuntime(pid, process, runtime.name, runtime.title, version, problems)
        sink.emit(fact.record(process, runtime.name))

    @contextmanager
    def _isolated(self, runtime: Runtime) -> Iterator[None]:
        """Turns an exception into a notice. In a worker's callback it would end the run."""
        try:
            yield
        except Exception as error:
            what = f"The support for {runtime.title} failed"
            self._context.sink.notice_failure(runtime.name, what, error)
