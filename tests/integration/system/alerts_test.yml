rule_files:
  - ../../../deploy/alerts.yml
tests:
  - interval: 1m
    input_series:
      - { series: 'ebpfprof_heap_sites{instance="leaky",verdict="growing"}', values: "1x60" }
      - { series: 'ebpfprof_heap_sites{instance="filled",verdict="growing"}', values: "1x20 0x40" }
      - { series: 'ebpfprof_heap_sites{instance="filled",verdict="plateau"}', values: "0x20 1x40" }
    alert_rule_test:
      - { eval_time: 20m, alertname: EbpfprofLeak }
      - eval_time: 55m
        alertname: EbpfprofLeak
        exp_alerts:
          - exp_labels: { instance: leaky, verdict: growing, severity: warning }
            exp_annotations:
              summary: "Memory has been growing at an allocation site on leaky."
              description: "The Memory view names the line. A cache that is still filling looks the same."

  - interval: 1m
    input_series:
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="slow",runtime="go",le="0.25"}', values: "0+90x30" }
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="slow",runtime="go",le="1.0"}', values: "0+100x30" }
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="slow",runtime="go",le="+Inf"}', values: "0+100x30" }
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="fast",runtime="go",le="0.25"}', values: "0+999x30" }
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="fast",runtime="go",le="1.0"}', values: "0+1000x30" }
      - { series: 'ebpfprof_gc_pause_seconds_bucket{instance="fast",runtime="go",le="+Inf"}', values: "0+1000x30" }
    alert_rule_test:
      - eval_time: 20m
        alertname: EbpfprofLongGcPauses
        exp_alerts:
          - exp_labels: { instance: slow, runtime: go, severity: warning }
            exp_annotations:
              summary: "Over 1% of go's GC pauses on slow exceed 250 ms."
              description: "The gc_pause profile shows the code that triggers them."

  - interval: 1m
    input_series:
      - { series: 'ebpfprof_recorded_seconds_total{instance="full"}', values: "0+60x5 300x25" }
      - { series: 'ebpfprof_recorded_seconds_total{instance="well"}', values: "0+60x30" }
    alert_rule_test:
      - eval_time: 20m
        alertname: EbpfprofNotRecording
        exp_alerts:
          - exp_labels: { instance: full, severity: warning }
            exp_annotations:
              summary: "The store of ebpfprof on full is not advancing."
              description: "The daemon may be dead, or its disk full: see `journalctl -u ebpfprof`."

  - interval: 1m
    input_series:
      - { series: 'up{job="hosts",instance="dead"}', values: "1x10 0x2000" }
      - { series: 'ebpfprof_recorded_seconds_total{job="hosts",instance="dead"}', values: "0+60x10 stale" }
      - { series: 'up{job="ebpfprof",instance="never"}', values: "0x2010" }
      - { series: 'up{job="hosts",instance="restarted"}', values: "1x10 0 1x2000" }
      - { series: 'ebpfprof_recorded_seconds_total{job="hosts",instance="restarted"}', values: "0+60x10 stale 720+60x2000" }
      - { series: 'up{job="hosts",instance="new store"}', values: "1x10 0 1x2000" }
      - { series: 'ebpfprof_recorded_seconds_total{job="hosts",instance="new store"}', values: "0+60x10 stale 0+60x2000" }
      - { series: 'up{job="hosts",instance="retired"}', values: "1x10 stale" }
      - { series: 'ebpfprof_recorded_seconds_total{job="hosts",instance="retired"}', values: "0+60x10 stale" }
      - { series: 'up{job="hosts",instance="another exporter"}', values: "0x2010" }
    alert_rule_test:
      - eval_time: 20m
        alertname: EbpfprofNotRecording
        exp_alerts: &down
          - exp_labels: { job: hosts, instance: dead, severity: warning }
            exp_annotations:
              summary: "The store of ebpfprof on dead is not advancing."
              description: "The daemon may be dead, or its disk full: see `journalctl -u ebpfprof`."
          - exp_labels: { job: ebpfprof, instance: never, severity: warning }
            exp_annotations:
              summary: "The store of ebpfprof on never is not advancing."
              description: "The daemon may be dead, or its disk full: see `journalctl -u ebpfprof`."
      - { eval_time: 33h, alertname: EbpfprofNotRecording, exp_alerts: *down }

  - interval: 30s
    input_series:
      - series: 'up{job="hosts",instance="dying"}'
        values: "1 1 0x3 1 1 0x3 1 1 0x3 1 1 0x3 1 1 0x3"
      - series: 'ebpfprof_recorded_seconds_total{job="hosts",instance="dying"}'
        values: "0 30 stale _x3 180 210 stale _x3 360 390 stale _x3 540 570 stale _x3 720 750 stale _x3"
    alert_rule_test:
      - eval_time: 14m
        alertname: EbpfprofNotRecording
        exp_alerts:
          - exp_labels: { job: hosts, instance: dying, severity: warning }
            exp_annotations:
              summary: "The store of ebpfprof on dying is not advancing."
              description: "The daemon may be dead, or its disk full: see `journalctl -u ebpfprof`."
