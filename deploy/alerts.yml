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
        expr: rate(ebpfprof_recorded_seconds_total[5m]) < 0.5
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The store of ebpfprof on {{ $labels.instance }} is not advancing."
          description: "Its disk may be full: see `journalctl -u ebpfprof`."
