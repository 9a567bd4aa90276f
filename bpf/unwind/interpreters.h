/* Calls the walker of the interpreter that a process has. */
#pragma once

#include "include/futex.h"
#include "runtimes/cpython.h"
#include "runtimes/cpython/gil.h"
#include "runtimes/ruby.h"

/* NULL unless the walk's layout has one. */
INLINE struct interpreter *enter_interpreter(struct walk *walk)
{
    u32 key = walk->layout;
    struct mapped_interpreter *mapped = bpf_map_lookup_elem(&mapped_interpreters, &key);
    if (!mapped)
        return NULL;
    key = mapped->module;
    struct interpreter *interpreter = bpf_map_lookup_elem(&interpreters, &key);
    if (interpreter)
        walk->interpreted = (struct interpreted){.bias = mapped->bias, .anchor = NO_ANCHOR};
    return interpreter;
}

/* `address` is that of a mutex, or of a futex that the thread is `waiting` on. */
INLINE bool belongs_to_global_lock(struct walk *walk, const struct interpreter *interpreter,
                                   u64 address, bool waiting)
{
    if (interpreter->walker == WALKER_PYTHON)
        return belongs_to_gil(walk, (struct python *)interpreter->settings, address, waiting);
    return belongs_to_gvl(walk, (struct ruby *)interpreter->settings, address, waiting);
}

/* The same for a probe that takes no stack. `walk` is scratch space. */
VERIFIED_ONCE int is_global_lock(struct walk *walk, const struct target *target, u64 address,
                                 int waiting)
{
    if (!walk || !target || !address || !(target->layout & 1))
        return false;
    walk->layout = target->layout;
    walk->born = target->born;
    walk->stack.pid = target->pid;
    const struct interpreter *interpreter = enter_interpreter(walk);
    return interpreter && belongs_to_global_lock(walk, interpreter, address, waiting);
}

/* `search` is for a walk that is repeated because it missed a Python thread state. */
VERIFIED_ONCE int walk_interpreter(struct walk *walk, int search)
{
    struct interpreter *interpreter = walk ? enter_interpreter(walk) : NULL;
    const struct cpu_registers *registers = thread_registers();
    if (!interpreter || !registers)
        return 0;
    walk->window.size = walk->values.size = 0;
    walk->codes.size = walk->bodies.size = walk->strings.size = 0;

    if (interpreter->walker == WALKER_PYTHON)
        walk_python(walk, (struct python *)interpreter->settings, search);
    else if (interpreter->walker == WALKER_RUBY)
        walk_ruby(walk, (struct ruby *)interpreter->settings);

    bool failed = walk->interpreted.ending == UNWIND_RUNTIME_ERROR;
    /* A page that a copy lacks says nothing against an interpreter's offsets. */
    if (thread_source() == RUNNING_THREAD && interpreter->walked < COUNTED_WALKS) {
        interpreter->failed += failed;
        interpreter->walked += !failed && walk->stack.depth > walk->depth_of_kernel_part;
    }
    /* The frames before an impossible one may be stale too. */
    if (failed || !walk->interpreted.code)
        drop_interpreted(walk);

    u64 futex = awaited_futex(registers);
    u8 ending = walk->interpreted.ending;
    if (futex && belongs_to_global_lock(walk, interpreter, futex, true))
        push_frame(walk, FRAME_GLOBAL_LOCK | interpreter->lock_frame);
    walk->interpreted.ending = ending;
    return 0;
}
