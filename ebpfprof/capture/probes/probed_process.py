"""A process under one collector's probes. They are tied to the process, so they survive exec."""

from collections.abc import Collection, Iterable

import msgspec

from ebpfprof.capture.probes.moved_code import Exclusion, MovedCodeGuard
from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.probes.schedule import Schedule
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image, Images

_START_UP_NS = 10**9


class ProbedProcess(msgspec.Struct, eq=False):
    image: Image
    moved_code: MovedCodeGuard
    divisible: bool = False
    """Its probes are of use one by one. Otherwise all are withheld if one is."""
    cpu_at_attach: int | None = None
    """Its CPU clock when we attached. None if it started later."""
    chosen: list[Probe] = []
    searched: object = None
    """What `chosen` was chosen from."""
    probes: tuple[Probe, ...] = ()
    schedule: Schedule | None = None
    given_up: bool = False
    exclusion: Exclusion | None = None
    """Why some of `chosen` are withheld, or were at first."""
    has_own_probes: bool = False
    """Probes were chosen for this image, and not only kept from the program before its exec."""
    _expected: list[Binary] = []
    _expected_settings: str = ""
    _starting_until: int | None = None
    """A new program maps its libraries one by one. Until then no probe is taken away."""

    def follow(self, images: Images) -> bool:
        """False once it has exited, or another thread than the main one has exec'ed."""
        while (end := self.image.end) is not None:
            pid = self.image.pid
            successor = images.at(pid, end, end) if images.knows(pid) else self.image
            if successor is self.image or pid not in self.image.live_threads:
                return False
            self._expected = self.image.expected or self._expected
            self._expected_settings = self.image.expected_settings or self._expected_settings
            self._starting_until, self.image = end + _START_UP_NS, successor
            self.exclusion, self.has_own_probes = None, False
            if self.schedule:
                self.schedule.became(successor)
        return True

    def binaries(self) -> list[Binary]:
        """In the order in which the loader looks symbols up, as far as addresses tell it."""
        mapped = self.image.space.binaries
        # The executable lies lowest, and each library below those that were loaded before it.
        main = next((b for b in mapped if ".so" not in b.name and b.path[:1] == "/"), None)
        libraries = [binary for binary in reversed(mapped) if binary is not main]
        expected = self.image.expected or (
            self._expected if main in (None, *self._expected) else []
        )
        return list(dict.fromkeys([*expected, *([main] if main else []), *libraries]))

    def drop_unsafe(self) -> None:
        """Takes away the probes that have become unsafe, as by an exec."""
        if self.probes:
            self.probes = self._permitted(self.probes, self._exclusion_for(self.probes))

    def adopt_choice(self) -> bool:
        """False if it is not yet known which of them are safe."""
        loading = self._starting_until is not None or bool(self.image.expected)
        probes = {_place(p): p for p in self.chosen if not (loading and p.site.late)}
        if self._starting_until is not None:
            probes = {_place(probe): probe for probe in self.probes} | probes
        exclusion = self._exclusion_for(probes.values())
        if exclusion.pending:
            return False
        if any(map(exclusion.blocks, probes.values())):
            self.exclusion = exclusion
        elif self.exclusion:
            self.exclusion = Exclusion(reason=self.exclusion.reason, starting=True)
        self.probes = self._permitted(probes.values(), exclusion)
        self.has_own_probes |= bool(self.chosen and self.probes)
        return True

    @property
    def needs_review(self) -> bool:
        """An exclusion can end, and code can move, without any sideband record."""
        if self.exclusion and self.exclusion.binaries:
            return True
        return bool(self.probes) and any(map(self._exclusion_for(self.probes).blocks, self.probes))

    def _exclusion_for(self, probes: Iterable[Probe]) -> Exclusion:
        binaries, expected = self.binaries(), self.image.expected or self._expected
        settings = self.image.expected_settings or self._expected_settings
        as_expected = bool(expected) and binaries[:1] == expected[:1]
        probed = {probe.binary for probe in probes}
        return self.moved_code.exclusion(
            self.image, binaries, probed, settings if as_expected else ""
        )

    def _permitted(self, probes: Collection[Probe], exclusion: Exclusion) -> tuple[Probe, ...]:
        safe = tuple(probe for probe in probes if not exclusion.blocks(probe))
        return safe if self.divisible or len(safe) == len(probes) else ()

    def finished_start_up(self, now: int) -> bool:
        """True at the first call after the start-up has ended."""
        if self._starting_until is None or now < self._starting_until:
            return False
        self._starting_until, self._expected = None, []
        return True

    @property
    def died_young(self) -> bool:
        """Its probes were waiting for it to be old enough. Ask before `end`."""
        waiting = self.schedule and self.schedule.not_before and not self.schedule.live.is_set()
        return bool(waiting and self.image.end)

    def end(self) -> None:
        if self.schedule:
            self.schedule.end()


def _place(probe: Probe) -> object:
    return probe.binary, probe.site.offset, probe.program, probe.returning
