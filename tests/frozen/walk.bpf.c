/* Runs the unwinder over the copy of a thread that replay.py has put in the maps. */
#include "unwind/copied_thread.h"
#include "unwind/unwinder.h"

MAP(frozen_walk, MAP_ARRAY, u32, struct walk, 1, 0);
MAP(frozen_key, MAP_ARRAY, u32, u64, 1, 0);

/* (pid) */
SEC("raw_tp")
int walk_frozen_thread(struct raw_arguments *arguments)
{
    struct target target = {.time = bpf_ktime_get_ns(), .pid = arguments->values[0]};
    struct process *process = bpf_map_lookup_elem(&processes, &target.pid);
    struct walk *walk = array_entry(&frozen_walk, 0);
    u64 *key = array_entry(&frozen_key, 0);
    if (!process || !walk || !key)
        return 0;
    target.born = process->born;
    target.layout = current_layout(process);
    *key = capture_stack(walk, &target, 0);
    return 0;
}
