/* Finishes a walk that had to wait for a table. */
#include "unwind/deferred_thread.h"
#include "unwind/unwinder.h"

/* (layout): goes on with the walk in the `replay` map. */
SEC("raw_tp")
int replay_walk(struct raw_arguments *arguments)
{
    struct replay *copy = array_entry(&replay, 0);
    if (!copy)
        return 0;
    copy->walk.layout = arguments->values[0];
    return run_walk(&copy->walk);
}
