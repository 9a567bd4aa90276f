groups:
  - name: ebpfprof
    rules:
      - alert: EbpfprofLeak
        expr: ebpfprof_heap_sites{verdict="growing"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Memory has been growing at an allocation site on {{ $labels.instance }}."
          description: "The Memory view names the line. A cache that is still filling looks the same."

      - alert: EbpfprofLongGcPauses
        expr: >
          histogram_quantile(0.99,
            sum by (job, instance, runtime, le) (rate(ebpfprof_gc_pause_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Over 1% of {{ $labels.runtime }}'s GC pauses on {{ $labels.instance }} exceed 250 ms."
          description: "The gc_pause profile shows the code that triggers them."

      - alert: EbpfprofNotRecording
        # A dead daemon has no metrics. Its target is known by its job's name, by what it served in
        # the last day, and after that by this alert. The counter includes the time between runs, so
        # only the failed scrapes show a daemon that keeps dying.
        expr: >
          rate(ebpfprof_recorded_seconds_total[5m]) < 0.5
          or (
            up and on (job, instance) (
              up{job="ebpfprof"}
              or last_over_time(ebpfprof_recorded_seconds_total[1d])
              or ALERTS{alertname="EbpfprofNotRecording"})
            unless on (job, instance) (
              rate(ebpfprof_recorded_seconds_total[5m])
              and on (job, instance) avg_over_time(up[5m]) >= 0.5))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The store of ebpfprof on {{ $labels.instance }} is not advancing."
          description: "The daemon may be dead, or its disk full: see `journalctl -u ebpfprof`."
