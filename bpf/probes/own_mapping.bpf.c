/* Looks up one of our own mappings. Its kernel inode identifies the file in a target's too. */
#include "include/memory_map.h"

#define MAX_TREE_HEIGHT 31

MAP(own_mapping, MAP_ARRAY, u32, struct map_cursor, 1, 0);

CALLBACK long descend(u32 level, struct map_cursor **cursor)
{
    if (step_through_map(*cursor) == MAP_STEP_ON && (*cursor)->node)
        return 0;
    return 1;
}

/* (address): leaves the mapping at that address of the collector's in `own_mapping`. */
SEC("raw_tp")
int find_own_mapping(struct raw_arguments *arguments)
{
    struct map_cursor *cursor = array_entry(&own_mapping, 0);
    if (!cursor)
        return 0;
    start_cursor(cursor, (u64)KERNEL_READ(bpf_get_current_task_btf()->mm), arguments->values[0]);
    bpf_loop(MAX_TREE_HEIGHT, descend, &cursor, 0);
    return 0;
}
