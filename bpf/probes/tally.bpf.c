/* The smallest user of uprobe.h: counts hits by tag and phase, sums their first arguments, and
 * takes stacks. It is what tests and benchmarks of the probe layer run. */
#include "include/uprobe.h"

SETTING bool with_stacks = false;

struct tally {
    u64 hits[PHASE_LINGER + 1];
    u64 sums[4]; /* of the arguments, or the first of the return values, in PHASE_OPEN */
};
MAP(tallies, MAP_ARRAY, u32, struct tally, 64, MMAPABLE);

WALKING_PROBE(tally_hit, registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    struct tally *tally = array_entry(&tallies, hit.tag);
    if (!tally || hit.phase > PHASE_LINGER)
        return 0;
    __sync_fetch_and_add(&tally->hits[hit.phase], 1);
    if (hit.phase != PHASE_OPEN)
        return 0;
    if (hit.site->returning)
        __sync_fetch_and_add(&tally->sums[0], RETURN_VALUE(registers));
#pragma unroll
    for (int i = 0; i < 4 && !hit.site->returning; i++)
        __sync_fetch_and_add(&tally->sums[i], probe_argument(&hit, registers, i));
    if (with_stacks)
        emit_event(&hit.target, PROFILE_ALLOC_OBJECTS, probe_stack(&hit), 1);
    end_probe(&hit, PROFILE_ALLOC_OBJECTS);
    return 0;
}
