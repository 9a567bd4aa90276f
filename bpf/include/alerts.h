/* News for the arming thread, which ebpfprof/capture/probes/guard.py reads. */
#pragma once

#include "include/kernel.h"

enum alert_kind {
    ALERT_TRACED,
    ALERT_FORKED
};

struct alert {
    u32 pid;
    u32 kind;
};
RING(alerts, 16384);

/* The processes whose next fork is to be told, since the child inherits their breakpoints. */
MAP(watched_forks, MAP_HASH, u32, u32, 4096, NO_PREALLOC);

INLINE void alert(u32 pid, enum alert_kind kind)
{
    struct alert record = {pid, kind};
    bpf_ringbuf_output(&alerts, &record, sizeof(record), RING_FORCE_WAKEUP);
}
