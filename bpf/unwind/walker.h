/* How a runtime takes part in a walk. Its header ends with DEFINE_WALKER, and has one line in
 * runtimes/walkers.h. dispatch.h calls the hooks. */
#pragma once

#include "unwind/walk.h"

/* Each hook is optional, and is inlined: call a VERIFIED_ONCE function for more than a few tests.
 * `settings` is what the runtime's driver has found out about the build. */
struct walker {
    /* Runs before the native walk. Pushes the frames that lie in the heap, and keeps in
     * WALKER_STATE whatever the other hooks need. */
    void (*begin)(struct walk *walk, const void *settings);
    /* Runs for each frame whose mapping carries the walker's bit, once the frame has been pushed.
     * Moves the registers and `pc` to the caller, or returns WALK_DECLINED. That bit is on the
     * runtime's binary and on code outside any file, which may be another runtime's. In a replay,
     * nothing but the stack can be read. */
    int (*step)(struct walk *walk);
    /* Runs for the same frames after the step, whoever took it. */
    void (*after_step)(struct walk *walk);
    /* Runs after the native walk. True starts the walk again, once, with `repeated` set. */
    bool (*wants_repeat)(struct walk *walk);
    /* Runs last, but not in a replay. This is the place to send the names of generated code: under
     * `step`, that would nest more calls than the verifier allows. */
    void (*finish)(struct walk *walk);
    /* `address` is that of a mutex, or of a futex that the thread is `waiting` on. */
    bool (*is_global_lock)(struct walk *walk, const void *settings, u64 address, bool waiting);
};

/* Those that no runtime defines stay empty, and the compiler drops their calls. */
#define EACH_WALKER(X) X(0) X(1) X(2) X(3) X(4) X(5) X(6) X(7) X(8) X(9) X(10) X(11)
#define DECLARE_WALKER(id) static const struct walker walker_##id;
EACH_WALKER(DECLARE_WALKER)

/* `id` is a number below MAX_WALKERS that no other walker has, or this does not compile. The driver
 * finds it in BTF by `name`. The hooks follow. */
#define DEFINE_WALKER(name, id, ...) DEFINE_NUMBERED_WALKER(name, id, __VA_ARGS__)
#define DEFINE_NUMBERED_WALKER(name, id, ...)                                                      \
    enum name##_walker{name##_walker_id = id};                                                     \
    EXPORT(enum, name##_walker);                                                                   \
    static const struct walker walker_##id = {__VA_ARGS__}

/* Some words of the walk as a walker's own struct. */
#define OVERLAY(type, words)                                                                       \
    ({                                                                                             \
        _Static_assert(sizeof(type) <= sizeof(words), "it must fit");                              \
        (type *)(words);                                                                           \
    })
#define WALKER_STATE(type, walk, id) OVERLAY(type, (walk)->states[id].own)

/* The runtimes of a process. */
struct runtime_set {
    u64 walkers; /* a bit for each */
    struct runtime_binary binaries[MAX_WALKERS];
};
/* By layout. Only odd layouts have an entry, so that other processes need no lookup. */
MAP(layout_runtimes, MAP_HASH, u32, struct runtime_set, 16384, NO_PREALLOC);

#define COUNTED_WALKS 1000

/* One build of a runtime whose walker has `begin`. */
struct runtime_build {
    u64 settings[16]; /* its walker's own struct */
    u64 lock_frame;   /* stands for a wait for its global lock */
    u32 walked;       /* walks that found frames and reached the outermost, up to COUNTED_WALKS */
    u32 failed;       /* walks that met something impossible meanwhile */
};
/* By module. */
MAP(runtime_builds, MAP_HASH, u32, struct runtime_build, 1024, NO_PREALLOC);
