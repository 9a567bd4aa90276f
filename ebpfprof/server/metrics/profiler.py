"""The profiler's own health and cost."""

from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics.family import Families, counter, gauge

_READINGS = [
    (counter, "profiler_cpu_seconds", "CPU time of the profiler's own processes."),
    (counter, "bpf_seconds", "Time spent in the profiler's BPF programs."),
    (counter, "worker_restarts", "Restarts of the process that reads binaries."),
    (gauge, "profiler_memory_bytes", "The profiler's summed PSS and BPF maps."),
]


def profiler_families(results: Results) -> Families:
    recording = results.recording
    latest = recording.latest_readings()

    def under(prefix: str) -> dict[str, float]:
        return {n.removeprefix(prefix): v for n, v in latest.items() if n.startswith(prefix)}

    lost = dict.fromkeys(recording.run.profiles, 0.0) | under("lost.")
    yield counter("lost", "Records that were dropped.", sum(lost.values()))
    yield counter("profile_lost", "Records that were dropped, by profile.", lost, "profile")
    meaning = "Estimated cost to the targets, as a share of their CPU time."
    yield gauge("overhead_ratio", meaning, under("overhead."), "collector")
    for kind, name, meaning in _READINGS:
        if name in latest:
            yield kind(name, meaning, latest[name])
    if "hz" in latest:
        yield gauge("sampling_frequency_hertz", "The current rate of CPU sampling.", latest["hz"])

    run = recording.run
    yield gauge("start_time_seconds", "Unix time when profiling began.", run.started_unix_ns / 1e9)
    yield counter("recorded_seconds", "Length of the recording.", recording.duration_ns / 1e9)
    yield gauge("build_info", "Always 1.", {run.host.ebpfprof: 1}, "version")
