/* Looks up one of our own mappings. Its kernel inode identifies the file in a target's too. */
#include "include/memory_map.h"

GLOBAL(struct map_cursor, own_mapping);

/* (address): leaves the mapping at that address of the collector's in `own_mapping`. */
SEC("raw_tp")
int find_own_mapping(struct raw_arguments *arguments)
{
    look_up_address(&own_mapping, (u64)KERNEL_READ(bpf_get_current_task_btf()->mm),
                    arguments->values[0]);
    return 0;
}
