/* The native heap: one program for the start of every allocator function, and one for its end. */
#include "probes/heap_release.h"
#include "probes/heap_timing.h"
#include "include/held_locks.h"

/* One sample stands for at most this many blocks. The rest of its weight is [skipped]. */
#define MAX_WEIGHT 1024
#define FREE_CALLS_PER_SAMPLE 32
/* A smaller block that is resized may come from an allocation that was not sampled. */
#define LEAST_CONTINUED (1 << 16)
#define ALL_HOLDS (1ll << 40)

SETTING bool count_allocated_bytes = true;
SETTING bool watch_locks = true;

/* For the benchmark that sets our cost against that of the probes alone, turn and turn about. */
SETTING bool may_idle = false;

/* Every trap costs the thread time, also that of a branch which is not taken. So `hit->phase` is
 * PHASE_CLOSED for whatever is not to be counted. NULL if there is nothing to do at all. */
INLINE struct heap_thread *begin_hit(struct hit *hit, struct cpu_registers *registers, bool leaving)
{
    hit->site = NULL;
    bool taken = !(may_idle && heap_control.idle) && begin_probe(hit, registers);
    if (!hit->site || !(windows_possible || taken))
        return NULL;
    struct heap_thread *thread =
        bpf_task_storage_get(&heap_threads, hit->target.task, NULL, STORAGE_CREATE);
    if (!thread)
        return NULL;
    if (windows_possible) {
        struct stopwatch *watch = &thread->stopwatch;
        watch->began_cpu = thread_cpu_time((void *)hit->target.task, hit->target.time);
        watch->phase = hit->phase;
        watch->price = hit->site->cost;
        watch->pc = allocator_of(hit->tag) == ALLOCATOR_MMAP ? 0 : PROGRAM_COUNTER(registers);
        watch->bare = leaving && watch->enters_malloc;
        watch->enters_malloc = !leaving && (hit->tag & (TAG_STEPPED | 0xff)) == SIGNATURE_MALLOC;
    }
    if (!taken)
        hit->phase = PHASE_CLOSED;
    thread->time = hit->target.time;
    thread->hit_frame = probe_frame(hit, registers);
    thread->hit_tag = hit->tag;
    if (thread->window != (u32)hit->window_number || thread->born != hit->target.born) {
        thread->born = hit->target.born;
        thread->window = hit->window_number;
        thread->window_start = hit->target.time;
        thread->pid = hit->target.pid;
        thread->tid = hit->target.tid;
        thread->frame = thread->freed = 0;
        thread->random = hit->target.time;
    }
    return thread;
}

/* Survivors are collected by the target's next call, and the target may be asleep or waiting for a
 * CPU when its window ends. So each recent block holds the window until it is freed. */
INLINE void end_hit(const struct hit *hit, struct heap_thread *thread)
{
    if (windows_possible && thread->holds) {
        add_holds(hit, thread->holds);
        thread->holds = 0;
    }
    end_probe(hit, PROFILE_ALLOC_SPACE);
    if (windows_possible)
        note_timing(thread);
}

/* Knuth's MMIX generator. With the kernel's mitigations, any helper costs tens of nanoseconds. */
INLINE u32 one_in(struct heap_thread *thread, u64 count)
{
    thread->random = thread->random * 6364136223846793005ull + 1442695040888963407ull;
    return (thread->random >> 32) * count >> 32 == 0 ? count : 0;
}

/* Credits a free to the stack and the thread that allocated the block. */
VERIFIED_ONCE int tally_release(struct heap_thread *thread)
{
    struct heap_process *process = thread ? heap_process(thread->pid) : NULL;
    if (!process)
        return 0;
    const struct block *block = &thread->release.block;
    if (!is_current(thread, block))
        return 0;
    struct tally_key key = {block->stack, thread->born, thread->window, block->tid, TALLY_RELEASED};
    key.bucket = bit_length(thread->time > block->time ? thread->time - block->time : 0);
    u64 whole = !thread->release.partial, weight = block_weight(block);
    struct tally released = {whole, whole * weight, weight * block_size(block)};
    if (!add_tally(&key, &released, true))
        __sync_fetch_and_add(&process->lost_frees, 1);
    return 0;
}

/* The block is taken out now: once it is free, another thread may be given its address. */
INLINE void begin_release(struct heap_thread *thread, const struct heap_process *process)
{
    struct release *release = &thread->release;
    release->address = thread->arguments[0];
    release->tracked = release->address && take_argument(thread);
    release->weight = 0;
    if (allocator_of(thread->hit_tag) == ALLOCATOR_MMAP)
        release->weight = release->tracked; /* any other mapping may be a file's */
    else if (release->address)
        release->weight = one_in(thread, process->interval ? FREE_CALLS_PER_SAMPLE : 1);
}

VERIFIED_ONCE int finish_release(struct heap_thread *thread)
{
    struct heap_process *process = thread ? heap_process(thread->pid) : NULL;
    if (!process || !thread->release.address)
        return 0;
    struct release *release = &thread->release;
    release->address = 0;
    if (allocator_of(thread->tag) != ALLOCATOR_MMAP)
        __sync_fetch_and_add(&process->net_blocks, -1);
    if (release->tracked)
        tally_release(thread);
    if (release->weight) {
        u64 bytes =
            release->tracked ? block_weight(&release->block) * block_size(&release->block) : 0;
        struct tally_key key = {release->caller, thread->born,    thread->window,
                                thread->tid,     TALLY_FREE_CALL, !release->tracked};
        struct tally calls = {1, release->weight, release->weight * bytes};
        add_tally_or_other(&key, &calls);
    }
    return 0;
}

/* `address` is 0 if it was not seen. */
VERIFIED_ONCE int tally_allocation(struct heap_thread *thread, u64 address)
{
    if (!thread)
        return 0;
    struct block *block = &thread->block;
    u64 size = thread->size, weight = thread->weight > MAX_WEIGHT ? MAX_WEIGHT : thread->weight;
    struct tally_key key = {STACK_SKIPPED, thread->born,    thread->window,
                            thread->tid,   TALLY_ALLOCATED, bit_length(size)};
    struct tally tally = {0, thread->weight - weight, (thread->weight - weight) * size};
    if (tally.blocks)
        add_tally(&key, &tally, true);
    key.stack = block->stack;
    tally = (struct tally){1, weight, weight * size};
    if (!add_tally_or_other(&key, &tally)) {
        count_loss(thread->pid, PROFILE_ALLOC_SPACE, tally.bytes);
        count_loss(thread->pid, PROFILE_ALLOC_OBJECTS, tally.blocks);
        return 0;
    }
    if (watch_locks)
        note_locks_held(thread->pid, thread->tid, key.stack, weight);
    block->stack = key.stack;
    block->time = thread->time;
    block->shape =
        size << BLOCK_SIZE_SHIFT | thread->continued | thread->server << BLOCK_WEIGHT_BITS | weight;
    block->tid = thread->tid;
    block->window = thread->window;
    if (address && thread->server == ALLOCATOR_MMAP)
        note_mapping(thread, address, size);
    if (address && keep_own_block(thread, address))
        return 0;
    /* Its free will not be recognised, so it must not count as live. */
    key.kind = TALLY_UNTRACKED;
    key.bucket = !address;
    struct heap_process *process = heap_process(thread->pid);
    if (!add_tally(&key, &tally, true) && process)
        __sync_fetch_and_add(&process->lost_frees, 1);
    return 0;
}

/* False if the call is not the program's own, or has been counted already. */
VERIFIED_ONCE int begin_call(struct heap_thread *thread, u64 caller)
{
    struct heap_process *process = thread ? heap_process(thread->pid) : NULL;
    if (!process)
        return false;
    if (thread->frame && is_nested(thread)) {
        note_nested(thread);
        if (!takes_over(thread))
            return false;
        /* The nested calls will count the free too, but may know its block by another address. */
        if (thread->release.address && thread->release.tracked)
            tally_release(thread);
        thread->weight = thread->release.address = 0;
    }
    if (thread->frame) {
        finish_release(thread);
        if (thread->tag & TAG_ENDS_UNSEEN && thread->weight && thread->size < IMPOSSIBLE_SIZE)
            tally_allocation(thread, 0);
    }
    thread->frame = 0;
    enum signature signature = signature_of(thread->hit_tag);
    u64 *arguments = thread->arguments;
    /* This is how a JVM gives memory back and keeps the addresses. */
    if (signature == SIGNATURE_MMAP && !arguments[2] && arguments[3] & MAP_FIXED) {
        signature = SIGNATURE_MUNMAP;
        thread->hit_tag += SIGNATURE_MUNMAP - SIGNATURE_MMAP;
    }
    if (signature == SIGNATURE_MMAP && (!arguments[2] || !(arguments[3] & MAP_ANONYMOUS) ||
                                        is_allocator_code(thread->pid, caller)))
        return false;
    /* No probe tells when a free ends, so one that goes on to another is known by its block. */
    if (signature == SIGNATURE_FREE && arguments[0] == thread->freed &&
        thread->hit_tag != thread->freed_tag)
        return false;
    bool with_header = signature == SIGNATURE_FREE && thread->freed_caller && frees_header(thread);
    thread->freed = signature == SIGNATURE_FREE ? arguments[0] : 0;
    thread->freed_frame = thread->hit_frame;
    thread->freed_caller = signature == SIGNATURE_FREE ? caller : 0;
    thread->freed_tag = thread->tag = thread->hit_tag;
    thread->release.address = thread->release.weight = thread->weight = 0;
    if (frees(signature))
        begin_release(thread, process);
    /* The wrapper's free has been counted, though it could not find the block. */
    if (with_header && thread->release.tracked)
        tally_release(thread);
    if (frees_only(signature))
        return !with_header;
    if (signature == SIGNATURE_MREMAP && !thread->release.tracked)
        return false;

    thread->frame = thread->hit_frame;
    thread->caller = caller;
    thread->server = allocator_of(thread->tag);
    thread->out = arguments[0];
    thread->size = signature == SIGNATURE_MALLOC ? arguments[0] : requested_size(thread);
    /* Poisson sampling in proportion to size, with probabilities that make whole weights. */
    u64 size = thread->size ? thread->size : 1, interval = process->interval;
    thread->weight = size >= interval ? 1 : one_in(thread, (interval + size - 1) / size);
    return true;
}

VERIFIED_ONCE int end_call(struct heap_thread *thread, u64 address)
{
    struct heap_process *process = thread ? heap_process(thread->pid) : NULL;
    if (!process)
        return 0;
    thread->frame = 0;
    bool mapped = allocator_of(thread->tag) == ALLOCATOR_MMAP;
    if (signature_of(thread->tag) == SIGNATURE_POSIX_MEMALIGN) {
        if ((u32)address || bpf_probe_read_user(&address, sizeof(address), thread->out))
            return 0;
    }
    struct release *release = &thread->release;
    if (!address || address >= IMPOSSIBLE_SIZE || thread->size >= IMPOSSIBLE_SIZE) {
        /* A resize that fails keeps the old block, but one to size 0 may free it. */
        if (!thread->size && !mapped) {
            finish_release(thread);
        } else if (release->address && release->tracked) {
            if (!keep_block(thread->pid, release->address, &release->block, false))
                tally_release(thread);
        }
        return 0;
    }
    thread->continued = 0;
    if (release->address) {
        if (release->tracked && is_current(thread, &release->block))
            thread->continued = release->block.shape & BLOCK_CONTINUED;
        else if (thread->size >= LEAST_CONTINUED)
            thread->continued = BLOCK_CONTINUED;
        finish_release(thread);
    }
    if (!mapped)
        __sync_fetch_and_add(&process->net_blocks, 1);
    /* It exists for the threads whose calls are being timed. */
    u64 *bytes = count_allocated_bytes
                     ? bpf_task_storage_get(&allocated_bytes, bpf_get_current_task_btf(), NULL, 0)
                     : NULL;
    if (bytes)
        *bytes += thread->size;
    /* A block that we still hold at this address was freed where no probe saw it. While every
     * free is probed that is rare, and the next free of the address settles it too. */
    if ((windows_possible || thread->weight) && take_released(thread, address))
        tally_release(thread);
    if (thread->weight)
        tally_allocation(thread, address);
    return 0;
}

/* After a window, frees are still seen for a moment. That weeds out short-lived blocks. */
VERIFIED_ONCE int linger(struct heap_thread *thread)
{
    if (!thread)
        return 0;
    thread->frame = 0;
    enum signature signature = signature_of(thread->hit_tag);
    /* A large block lives through a resize. If it moves, the checks of survivors will notice. */
    if (!frees(signature) || (!frees_only(signature) && requested_size(thread) >= LEAST_CONTINUED))
        return 0;
    if (take_argument(thread))
        tally_release(thread);
    return 0;
}

VERIFIED_ONCE int note_sample(struct heap_thread *thread, u64 stack)
{
    if (!thread)
        return 0;
    thread->block.stack = thread->release.caller = stack;
    if (stack == STACK_LOST)
        count_loss(thread->pid, PROFILE_ALLOC_SPACE, 0);
    /* For a mean, one sample in a few is enough, and an update may be lost. */
    if (thread->time % 8 == 0) {
        heap_control.samples++;
        heap_control.sample_nanoseconds += bpf_ktime_get_ns() - thread->time;
    }
    return 0;
}

INLINE void enter(const struct hit *hit, struct heap_thread *thread,
                  struct cpu_registers *registers)
{
    enum signature signature = signature_of(hit->tag);
    thread->arguments[0] = registers->FIRST_ARGUMENT;
    if (!(hit->tag & TAG_PLAIN))
        thread->arguments[0] = probe_argument(hit, registers, 0);
    if (signature != SIGNATURE_MALLOC && signature != SIGNATURE_FREE) {
        thread->arguments[1] = probe_argument(hit, registers, 1);
        thread->arguments[2] = probe_argument(hit, registers, 2);
        thread->arguments[3] = probe_argument(hit, registers, 3);
    }
    bool known_free = signature == SIGNATURE_FREE && allocator_of(hit->tag) != ALLOCATOR_CUSTOM;
    if (hit->phase == PHASE_LINGER) {
        linger(thread);
        if (collect_survivors(thread->pid, thread->window))
            thread->holds = -ALL_HOLDS;
    } else if (begin_call(thread, known_free ? 0 : probe_caller(hit, registers))) {
        if (thread->weight || thread->release.weight)
            note_sample(thread, probe_stack(hit));
        if (frees_only(signature_of(thread->tag)))
            finish_release(thread);
    }
}

WALKING_PROBE(enter_allocator, registers)
{
    struct hit hit;
    struct heap_thread *thread = begin_hit(&hit, registers, false);
    if (!thread)
        return 0;
    if (hit.phase != PHASE_CLOSED)
        enter(&hit, thread, registers);
    end_hit(&hit, thread);
    return 0;
}

/* On the way out of a function, where its result is known. It may be some instructions early. */
SEC("uprobe")
int leave_allocator(struct cpu_registers *registers)
{
    struct hit hit;
    struct heap_thread *thread = begin_hit(&hit, registers, true);
    if (!thread)
        return 0;
    if (hit.phase != PHASE_CLOSED && thread->frame && thread->frame == thread->hit_frame) {
        u64 result = RETURN_VALUE(registers);
        end_call(thread, hit.tag & TAG_PLAIN ? result : probe_argument(&hit, registers, 0));
    }
    end_hit(&hit, thread);
    return 0;
}
