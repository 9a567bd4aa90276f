/* Finishes a walk that had to wait for a table. */
#include "unwind/deferred_thread.h"
#include "unwind/unwinder.h"

/* (layout): goes on with the walk in `replay`. */
SEC("raw_tp")
int replay_walk(struct raw_arguments *arguments)
{
    replay.walk.layout = arguments->values[0];
    return run_walk(&replay.walk);
}
