"""OCaml 4 and 5. A minor collection is also an allocation sample, because every allocated
word is equally likely to be the one that fills the minor heap."""

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import THREAD_POINTER, Value, argument, constant, recall
from ebpfprof.runtimes.ocaml import DOMAIN_FIELD
from ebpfprof.worker.jobs.sites import FindSites

_MINOR, _MAJOR, _COMPACTION = range(3)
_WORD = 8
# One combined allocation takes at most Max_young_wosize words and a header.
_LARGEST_YOUNG = 257 * _WORD
_DOMAINS_SUMMED = 16

# From caml/domain_state.tbl, for bytecode and stripped programs. The others have them as symbols.
_FIELDS = {
    "4.13": {
        "young_ptr": 1,
        "young_alloc_end": 7,
        "young_trigger": 9,
        "stat_minor_words": 37,
        "stat_promoted_words": 38,
        "stat_major_words": 39,
        "stat_major_collections": 41,
        "stat_heap_wsz": 42,
        "stat_compactions": 44,
    },
    "5.3": {
        "young_ptr": 1,
        "young_end": 3,
        "young_trigger": 4,
        "allocated_words": 16,
        "shared_heap": 35,
        "stat_minor_words": 48,
        "stat_promoted_words": 49,
        "stat_major_words": 50,
    },
}
_SLICE, _FINISH = "caml_major_collection_slice", "caml_finish_major_cycle"
_PROMOTE, _COMPACT = "caml_empty_minor_heap_promote", "caml_compact_heap"
_PAUSES = ("caml_empty_minor_heap", "caml_empty_minor_heaps_once", _SLICE, _FINISH)


class OCamlGc(Observer):
    remedy = "use a build that is not stripped, with OCaml 4.10 or later"

    def search(self) -> FindSites:
        return FindSites(
            runtime="ocaml",
            functions={
                **dict.fromkeys((*_PAUSES, "do_compaction", "caml_cycle_heap_from_stw_single"), 0),
                **dict.fromkeys((_PROMOTE, _COMPACT), 3),
                "caml_alloc_shr": 1,
            },
            exits=True,
            early_exits=True,
            symbols=[
                *("Caml_state", "caml_allocated_words", "caml_fl_cur_wsz", "sampled_gc_stats"),
                *("caml_num_domains_running", "next_domain_unique_id"),
            ],
        )

    def plan(self, at: Locator) -> Plan:
        points = self._version_4(at) if at.has("Caml_state") else self._version_5(at)
        return Plan(("minor", "major", "compaction"), points)

    def _field(self, at: Locator, state: Value, name: str) -> Value:
        usual = _FIELDS.get(self.build.series, {}).get(name, -1)
        index = at.found.symbols.get(DOMAIN_FIELD + name, usual)
        at.require(index >= 0, "the layout of its state is unknown")
        return state.load(index * _WORD)

    def _young(self, at: Locator, state: Value, end: str) -> tuple[Value, events.Event]:
        """A collection that was asked for, or that another domain caused, blames no stack."""
        pointer = self._field(at, state, "young_ptr")
        used = self._field(at, state, end) - pointer
        filled = pointer < self._field(at, state, "young_trigger") + 2 * _LARGEST_YOUNG
        blamed = filled | recall("slicing", THREAD_POINTER).otherwise(0)
        return used, events.allocate(bytes=used, limit=constant(0).when(blamed.equals(0)))

    def _version_4(self, at: Locator) -> list[Point]:
        state = at.symbol("Caml_state").load()
        minor, major, promoted = (
            self._field(at, state, f"stat_{name}_words").from_double()
            for name in ("minor", "major", "promoted")
        )
        total = (minor + major + at.symbol("caml_allocated_words").load() - promoted) * _WORD
        used, allocate = self._young(at, state, "young_alloc_end")
        size = self._field(at, state, "stat_heap_wsz") * _WORD
        live = size - at.symbol("caml_fl_cur_wsz").load() * _WORD
        block = (argument(0) + 1) * _WORD
        points = [
            at.entry("caml_empty_minor_heap").emits(
                events.stop(), events.start(_MINOR), allocate, events.total(total + used), when=used
            ),
            at.exits("caml_empty_minor_heap").emits(events.resume(), events.heap(size)),
            at.entry("caml_alloc_shr").emits(
                events.allocate(block), events.total(total + block), hot=True
            ),
        ]
        compact = "do_compaction" if at.has("do_compaction") else _COMPACT
        # A slice may end a cycle or none, and then go on to run another and a compaction.
        for scope, (function, generation, name) in enumerate(
            (
                (_SLICE, _MAJOR, "stat_major_collections"),
                (_FINISH, _MAJOR, "stat_major_collections"),
                (compact, _COMPACTION, "stat_compactions"),
            ),
            start=1,
        ):
            counter = self._field(at, state, name)
            done = counter - recall(name)
            points += [
                at.entry(function).emits(
                    events.stop(generation, scope),
                    events.remember(name, recall(name).otherwise(counter)),
                ),
                at.exits(function).emits(
                    events.start(generation, done),
                    events.end(generation),
                    events.heap(live=live),
                    when=done,
                ),
                at.exits(function).emits(
                    events.resume(scope=scope), events.heap(size), events.remember(name, counter)
                ),
            ]
        return points

    def _version_5(self, at: Locator) -> list[Point]:
        promote = at.entry(_PROMOTE)
        # Every domain runs these handlers, with itself and all the participants as arguments.
        state = argument(0)
        is_first = argument(2).load().equals(state)
        used, allocate = self._young(at, state, "young_end")
        points = [
            promote.emits(allocate),
            promote.emits(events.start(_MINOR), when=is_first),
            at.entry("caml_cycle_heap_from_stw_single").emits(events.start(_MAJOR)),
            at.entry("caml_alloc_shr").emits(events.allocate((argument(0) + 1) * _WORD), hot=True),
        ]
        for scope, function in enumerate(_PAUSES[1:]):
            points.append(at.entry(function).emits(events.stop(min(scope, _MAJOR), scope)))
            points.append(at.exits(function).emits(events.resume(scope=scope)))
        # Allocation drives the slices, and so the minor collections that their phases ask for.
        points.append(at.entry(_SLICE).emits(events.remember("slicing", 1, THREAD_POINTER)))
        points.append(at.exits(_SLICE).emits(events.remember("slicing", 0, THREAD_POINTER)))
        if at.has(_COMPACT):
            points.append(at.entry(_COMPACT).emits(events.start(_COMPACTION), when=is_first))
        if at.has("next_domain_unique_id"):
            minor, major, unsliced, promoted = (
                self._field(at, state, f"{name}_words")
                for name in ("stat_minor", "stat_major", "allocated", "stat_promoted")
            )
            total = (minor + major + unsliced - promoted) * _WORD + used
            only_domain = at.symbol("next_domain_unique_id").load() < 2
            points.append(promote.emits(events.total(total), when=only_domain))
        if at.has("heap_stats", "sampled_gc_stats"):
            points += self._heap_of_version_5(at, state)
        return points

    def _heap_of_version_5(self, at: Locator, state: Value) -> list[Point]:
        """From struct heap_stats in caml/gc_stats.h: pool_words and large_words."""
        domains = at.symbol("caml_num_domains_running").load()
        own = recall("heap") + at.number("heap_stats")
        alone = events.heap(((own.load() + own.load(40)) * _WORD).when(domains.equals(1)))
        samples, words = at.symbol("sampled_gc_stats").load(), constant(0)
        for domain in range(_DOMAINS_SUMMED):
            words = words + samples.load(96 * domain + 32) + samples.load(96 * domain + 72)
        heap = self._field(at, state, "shared_heap").when(domains.equals(1))
        return [
            at.entry(_PROMOTE).emits(events.remember("heap", heap), alone),
            at.exits(_SLICE).emits(alone),
            at.exits(_FINISH).emits(alone),
            at.entry("caml_cycle_heap_from_stw_single").emits(
                events.heap(words * _WORD),
                when=(domains > 1) & (domains < _DOMAINS_SUMMED) & (self.build.series == "5.3"),
            ),
        ]


OBSERVER = OCamlGc
