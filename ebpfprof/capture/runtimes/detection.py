"""Which runtimes each target has. A binary is surveyed once, however many processes map it."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.runtimes.driver import Build, Driver, Instance
from ebpfprof.common.runtimes import Runtime, all_runtimes
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.detect_runtimes import DetectRuntimes, Evidence

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context


class Runtimes:
    def __init__(self, context: "Context") -> None:
        self._context = context
        self._survey = DetectRuntimes(
            {name: each.signature for name, each in all_runtimes().items()}
        )
        self._drivers: dict[str, Driver] = {}
        self._surveying: set[Binary] = set()
        self._builds: dict[Binary, list[Build]] = {}
        self._unready: list[Build] = []
        self._instances: dict[Image, dict[str, Instance]] = {}
        self._undecided: set[Image] = set()
        self.on_build: list[Callable[[Build], None]] = []
        """Called for each new build; under `run`, for the command's before it starts."""
        self.on_instance: list[Callable[[Instance], None]] = []

    @property
    def settled(self) -> bool:
        return not (self._surveying or self._unready)

    @property
    def images(self) -> list[Image]:
        """Those that have a runtime."""
        return list(self._instances)

    def knows(self, binaries: list[Binary]) -> bool:
        """Whether `on_build` has been called for every runtime in them."""
        for binary in binaries:
            self._request(binary)
        unready = (build.binary for build in self._unready)
        return self._surveying.union(unready).isdisjoint(binaries)

    def of(self, image: Image) -> list[Instance]:
        return list(self._instances.get(image, {}).values())

    def image_changed(self, image: Image) -> None:
        for binary in image.space.binaries:
            self._request(binary)
        self._undecided.add(image)
        self._decide(image)

    def poll(self) -> None:
        """Also surveys the binaries that a command is expected to map."""
        for binary in self._context.tables.loading:
            self._request(binary)
        for build in list(self._unready):
            if self._drivers[build.runtime.name].is_loading(build):
                continue
            self._unready.remove(build)
            for listener in self.on_build:
                with self._isolated(build.runtime):
                    listener(build)
        for image in list(self._undecided):
            self._decide(image)

    def tick(self, now: int) -> None:
        for driver in self._drivers.values():
            with self._isolated(driver.runtime):
                driver.tick(now)
        for image in self._instances.keys() - set(self._context.images):
            for name, instance in self._instances.pop(image).items():
                with self._isolated(instance.build.runtime):
                    self._drivers[name].end(instance)
        self._builds = {b: builds for b, builds in self._builds.items() if b.fd is not None}

    def _request(self, binary: Binary) -> None:
        if binary.fd is None or binary.path == VDSO:
            return
        if binary not in self._builds and binary not in self._surveying:
            self._surveying.add(binary)
            self._context.worker.submit(self._survey, [binary.fd], partial(self._surveyed, binary))

    def _surveyed(self, binary: Binary, reply: dict[str, Evidence] | Failure) -> None:
        self._surveying.discard(binary)
        self._builds[binary] = []
        for name, evidence in {}.items() if isinstance(reply, Failure) else reply.items():
            runtime = all_runtimes()[name]
            with self._isolated(runtime):
                driver = self._driver(runtime)
                build = Build(runtime, binary, evidence, driver.version(evidence))
                driver.load(build)
                self._builds[binary].append(build)
                self._unready.append(build)
        if self._builds[binary] or self.settled:
            self.poll()

    def _driver(self, runtime: Runtime) -> Driver:
        if runtime.name not in self._drivers:
            part = runtime.part("driver")
            self._drivers[runtime.name] = (part.DRIVER if part else Driver)(runtime, self._context)
        return self._drivers[runtime.name]

    def _decide(self, image: Image) -> None:
        binaries = image.space.binaries
        builds = [build for binary in binaries for build in self._builds.get(binary, ())]
        for build in builds:
            known = self._instances.get(image, {})
            if build not in self._unready and build.runtime.name not in known:
                self._begin(build, image)
        if self._surveying.isdisjoint(binaries) and not any(b in self._unready for b in builds):
            self._undecided.discard(image)

    def _begin(self, build: Build, image: Image) -> None:
        mapping = next(m for m in image.space.mappings if m.binary is build.binary)
        bias = mapping.bias_among(build.evidence.segments)
        instance = Instance(build, image, bias, self._record)
        instance.set_problem("frames", build.problem)
        self._instances.setdefault(image, {})[build.runtime.name] = instance
        for listener in (self._drivers[build.runtime.name].begin, *self.on_instance):
            with self._isolated(build.runtime):
                listener(instance)
        self._record(instance)

    def _record(self, instance: Instance) -> None:
        runtime, sink = instance.build.runtime, self._context.sink
        process = sink.process_id(instance.image)
        pid, version, problems = instance.image.pid, instance.build.version, instance.problems
        fact = DetectedRuntime(pid, process, runtime.name, runtime.title, version, problems)
        sink.emit(fact.record(process, runtime.name))

    @contextmanager
    def _isolated(self, runtime: Runtime) -> Iterator[None]:
        """Callbacks of the worker run outside any collector, so a fault would end the run."""
        try:
            yield
        except Exception as error:
            if os.environ.get("EBPFPROF_DEBUG"):
                traceback.print_exc()
            self._context.sink.notice(
                f"failed.{runtime.name}",
                f"The support for {runtime.title} failed: {error!r}. EBPFPROF_DEBUG=1 shows where.",
            )
