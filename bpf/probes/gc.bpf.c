/* Garbage collections and managed allocation. The gc and managed collectors each load a copy. */
#include "runtimes/erlang.h"
#include "runtimes/boehm.h"
#include "probes/gc_events.h"

WALKING_PROBE(on_gc_point, registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    observe(&hit, registers);
    end_probe(&hit, charged_profile);
    return 0;
}
