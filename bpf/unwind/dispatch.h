/* Calls the hooks of the walkers that a process needs. They are described in walker.h. */
#pragma once

#include "include/futex.h"
#include "runtimes/walkers.h"

/* A bit for each. The verifier does not look at the others. */
SETTING u16 loaded_walkers = 0xffff;

/* Whether walker `id` has this hook and is among `walkers`. */
#define HAS_HOOK(id, hook, walkers)                                                                \
    (walker_##id.hook && loaded_walkers & BIT(id) && (walkers)&BIT(id))

/* Sets `walkers`, and their binaries, from the walk's layout. */
VERIFIED_ONCE int find_walkers(struct walk *walk)
{
    if (!walk)
        return 0;
    u32 layout = walk->layout;
    const struct runtime_set *set = bpf_map_lookup_elem(&layout_runtimes, &layout);
    walk->walkers = set ? set->walkers : 0;
#define COPY_BINARY(id)                                                                            \
    if (walker_##id.begin && set)                                                                  \
        walk->states[id].binary = set->binaries[id];
    EACH_WALKER(COPY_BINARY)
    return 0;
}

/* Makes `interpreted` ready for a walker. NULL if its build has been withdrawn. */
INLINE struct runtime_build *enter_runtime(struct walk *walk, u32 id)
{
    u32 module = walk->states[id].binary.module;
    walk->interpreted = (struct interpreted){.bias = walk->states[id].binary.bias};
    return bpf_map_lookup_elem(&runtime_builds, &module);
}

/* Keeps or drops the frames that `begin` has pushed. */
INLINE void judge_interpreted(struct walk *walk, struct runtime_build *build)
{
    bool failed = walk->interpreted.ending == UNWIND_RUNTIME_ERROR;
    /* A page that a copy lacks says nothing against an interpreter's offsets. */
    if (thread_source() == RUNNING_THREAD && build->walked < COUNTED_WALKS) {
        build->failed += failed;
        build->walked += !failed && walk->stack.depth > walk->interpreter_start.depth + 1;
    }
    /* The frames before an impossible one may be stale too. */
    if (failed || !walk->interpreted.code)
        drop_frames_since(walk, walk->interpreter_start);
    if (walk->interpreted.ending != UNWIND_COMPLETE)
        walk->interpreted_ending = walk->interpreted.ending;
}

INLINE int begin_walker(struct walk *walk, const struct walker *walker, u32 id)
{
    const struct cpu_registers *registers = thread_registers();
    if (!walker->begin || !walk || !registers)
        return 0;
    struct runtime_build *build = enter_runtime(walk, id);
    if (!build) {
        walk->walkers &= ~BIT(id);
        return 0;
    }
    walk->window.size = walk->values.size = 0;
    walk->codes.size = walk->bodies.size = walk->strings.size = 0;
    walk->interpreter_start = checkpoint(walk);
    push_frame(walk, FRAME_TAG(FRAME_INTERPRETER) | walk->states[id].binary.module);
    walker->begin(walk, build->settings);
    judge_interpreted(walk, build);

    u64 futex = walker->is_global_lock ? awaited_futex(registers) : 0;
    if (futex && walker->is_global_lock(walk, build->settings, futex, true))
        walk->lock_frame = build->lock_frame;
    return 0;
}

/* A function for each walker, so that neither their paths nor their stack frames add up. */
#define DEFINE_BEGIN(id)                                                                           \
    VERIFIED_ONCE int begin_walker_##id(struct walk *walk)                                         \
    {                                                                                              \
        return begin_walker(walk, &walker_##id, id);                                               \
    }
EACH_WALKER(DEFINE_BEGIN)

INLINE void begin_walkers(struct walk *walk)
{
    find_walkers(walk);
    /* Its walker is being loaded. Until then the stack lacks frames, and must say so. */
    if (walk->walkers & ~loaded_walkers)
        walk->interpreted_ending = UNWIND_MAPPING_CHANGED;
    walk->lock_frame = 0;
#define BEGIN(id)                                                                                  \
    if (HAS_HOOK(id, begin, walk->walkers))                                                        \
        begin_walker_##id(walk);
    EACH_WALKER(BEGIN)
    if (walk->lock_frame)
        push_frame(walk, FRAME_TAG(FRAME_GLOBAL_LOCK) | walk->lock_frame);
}

/* Offers the latest frame to `walkers`, until one takes it. */
INLINE int step_by_walkers(struct walk *walk, u64 walkers)
{
    int outcome;
#define STEP(id)                                                                                   \
    if (HAS_HOOK(id, step, walkers) && (outcome = walker_##id.step(walk)) != WALK_DECLINED)        \
        return outcome;
    EACH_WALKER(STEP)
    return WALK_DECLINED;
}

INLINE void after_step_by_walkers(struct walk *walk, u64 walkers)
{
#define AFTER_STEP(id)                                                                             \
    if (HAS_HOOK(id, after_step, walkers))                                                         \
        walker_##id.after_step(walk);
    EACH_WALKER(AFTER_STEP)
}

/* Asks all of them, as each may have to prepare. */
INLINE bool a_walker_wants_repeat(struct walk *walk)
{
    bool wanted = false;
#define WANTS_REPEAT(id)                                                                           \
    if (HAS_HOOK(id, wants_repeat, walk->walkers))                                                 \
        wanted |= walker_##id.wants_repeat(walk);
    EACH_WALKER(WANTS_REPEAT)
    return wanted;
}

INLINE void finish_walkers(struct walk *walk)
{
#define FINISH(id)                                                                                 \
    if (HAS_HOOK(id, finish, walk->walkers))                                                       \
        walker_##id.finish(walk);
    EACH_WALKER(FINISH)
}

/* For a probe that takes no stack. `walk` is scratch space. */
VERIFIED_ONCE int is_global_lock(struct walk *walk, const struct target *target, u64 address,
                                 int waiting)
{
    if (!walk || !target || !address || !(target->layout & 1))
        return false;
    walk->layout = target->layout;
    walk->born = target->born;
    walk->stack.pid = target->pid;
    find_walkers(walk);
    const struct runtime_build *build;
#define IS_GLOBAL_LOCK(id)                                                                         \
    if (HAS_HOOK(id, is_global_lock, walk->walkers) && (build = enter_runtime(walk, id)) &&        \
        walker_##id.is_global_lock(walk, build->settings, address, waiting))                       \
        return true;
    EACH_WALKER(IS_GLOBAL_LOCK)
    return false;
}
