/* What every uprobe program starts with: its site, its window, its arguments and its stack.
 * ebpfprof/capture/probes/programs.py fills the maps. */
#pragma once

#include "unwind/running_thread.h"
#include "unwind/unwinder.h"

#define MAX_ARGUMENTS 12
#define MAX_SITES 4096
#define MAX_PROBED_PROCESSES 4096

enum site_constant {
    NO_REGISTER = 0xff,
    UNCONDITIONAL = 0xff
};
EXPORT(enum, site_constant);

/* base + index * scale + offset, in memory if `scale` is not 0. Registers are byte offsets into
 * struct cpu_registers. */
struct argument {
    s32 offset;
    u8 base;
    u8 index;
    u8 scale;
    signed char size; /* negative if signed, 0 if there is no such argument */
};

struct probe_site {
    u64 tag;
    u64 address; /* in the ELF file */
    u64 last_hit;
    s32 sp_moved;
    u32 cost; /* of the traps, in nanoseconds */
    u8 condition;
    bool returning;
    u8 unused[6];
    struct argument arguments[MAX_ARGUMENTS];
};
MAP(probe_sites, MAP_ARRAY, u32, struct probe_site, MAX_SITES, MMAPABLE);

enum phase {
    PHASE_CLOSED,
    PHASE_OPEN,
    PHASE_LINGER
};
EXPORT(enum, phase);

/* One for each probed process. */
struct window {
    u64 state;   /* its number, and its phase in the low two bits */
    u64 changed; /* when `state` last did */
    u64 hits;
    u64 cost;  /* nanoseconds that the probes have taken from the process */
    u64 alarm; /* a cost at which the arming thread wants to be woken */
    u64 last_hit;
    s64 holds;
    u64 pid; /* if this is its entry in `window_slots`, which then need not be asked */
};
MAP(windows, MAP_ARRAY, u32, struct window, MAX_PROBED_PROCESSES, MMAPABLE);
MAP(window_slots, MAP_HASH, u32, u32, MAX_PROBED_PROCESSES, NO_PREALLOC);
RING(window_alarms, 65536);

/* A multi link's cookie is a site. A perf event's is MAX_SITES or more, and stands for a group of
 * sites, which differ in their offsets in a page. */
MAP(group_sites, MAP_HASH, struct part_key, u32, 4 * MAX_SITES, NO_PREALLOC);
MAP(armed_groups, MAP_HASH, struct part_key, u32, 4 * MAX_PROBED_PROCESSES, NO_PREALLOC);

/* A site's price is calibrated in a tight loop. After the target has done other work the trap meets
 * cold caches and predictors, and was measured to cost up to twice as much. It cannot have cost
 * more than the time since the probe before it. */
#define MOST_COLD_SURCHARGE 2000
MAP(latest_probe, MAP_PERCPU_ARRAY, u32, u64, 1, 0);

struct hit {
    struct target target;
    struct probe_site *site;
    struct window *window;
    u64 tag;
    u32 window_number;
    enum phase phase;
};

/* A probe's tag as a struct of 8 bytes, which `pack_tag` in Python has filled. */
#define TAG_AS(type, tag)                                                                          \
    (((union {                                                                                     \
         u64 word;                                                                                 \
         struct type members;                                                                      \
     }){tag})                                                                                      \
         .members)

/* (slot, number, phase) */
SEC("raw_tp")
int set_phase(struct raw_arguments *arguments)
{
    struct window *window = array_entry(&windows, arguments->values[0]);
    if (!window)
        return 0;
    if (arguments->values[2] == PHASE_OPEN)
        window->holds = 0;
    window->changed = bpf_ktime_get_ns();
    *(volatile u64 *)&window->state = arguments->values[1] << 2 | arguments->values[2];
    return 0;
}

VERIFIED_ONCE int site_in_group(u32 group, u32 pid)
{
    struct part_key key = {group, pid};
    if (!bpf_map_lookup_elem(&armed_groups, &key))
        return MAX_SITES;
    /* Points at a struct uprobe_dispatch_data, from kernel/trace/trace_probe.h, whose second word
     * is the breakpoint's address, in a return probe too. */
    u64 *dispatch = (u64 *)bpf_get_current_task_btf()->utask->vaddr;
    key.part = KERNEL_READ(dispatch[1]) % PAGE_SIZE;
    u32 *site = bpf_map_lookup_elem(&group_sites, &key);
    return site ? *site : MAX_SITES;
}

INLINE void note_probe_time(u64 time)
{
    u64 *latest = array_entry(&latest_probe, 0);
    if (latest)
        *latest = time;
}

INLINE u64 trap_cost(const struct probe_site *site, u64 time)
{
    u64 *latest = array_entry(&latest_probe, 0);
    u64 gap = latest ? time - *latest : 0, warm = site->cost;
    u64 cold = warm + (warm < MOST_COLD_SURCHARGE ? warm : MOST_COLD_SURCHARGE);
    return gap < warm ? warm : gap < cold ? gap : cold;
}

/* Returns the process's entry in `windows`. Inlined, its branches would multiply the paths through
 * its callers. */
VERIFIED_ONCE int charge_trap(u32 site_index, u32 pid, u64 time)
{
    struct probe_site *site = array_entry(&probe_sites, site_index);
    u32 slot = pid % MAX_PROBED_PROCESSES;
    struct window *window = array_entry(&windows, slot);
    if (!window || window->pid != pid) {
        u32 key = pid, *listed = bpf_map_lookup_elem(&window_slots, &key);
        slot = listed ? *listed : MAX_PROBED_PROCESSES;
        window = array_entry(&windows, slot);
    }
    if (!site || !window)
        return MAX_PROBED_PROCESSES;
    site->last_hit = window->last_hit = time;
    __sync_fetch_and_add(&window->hits, 1);
    __sync_fetch_and_add(&window->cost, trap_cost(site, time));
    note_probe_time(time);
    if (window->cost > window->alarm) {
        window->alarm = -1;
        u64 record = slot;
        bpf_ringbuf_output(&window_alarms, &record, sizeof(record), RING_FORCE_WAKEUP);
    }
    return slot;
}

/* False if there is nothing to do: the thread is no target, or the branch is not taken. */
INLINE bool begin_probe(struct hit *hit, struct cpu_registers *registers)
{
    if (!find_target(&hit->target))
        return false;
    u64 cookie = bpf_get_attach_cookie(registers);
    u32 index = cookie >= MAX_SITES ? site_in_group(cookie, hit->target.pid) : cookie;
    u32 slot = charge_trap(index, hit->target.pid, hit->target.time);
    struct probe_site *site = array_entry(&probe_sites, index);
    struct window *window = array_entry(&windows, slot);
    if (!site || !window)
        return false;

    u64 state = *(volatile u64 *)&window->state;
    hit->site = site;
    hit->window = window;
    hit->tag = site->tag;
    hit->window_number = state >> 2;
    hit->phase = state & 3;
    return site->condition == UNCONDITIONAL || branch_is_taken(site->condition, registers->flags);
}

/* Charges the program's own time to the budget. */
INLINE void end_probe(const struct hit *hit, enum profile profile)
{
    u64 now = bpf_ktime_get_ns(), elapsed = now - hit->target.time;
    note_probe_time(now);
    /* Any longer and the thread was preempted, which is not our doing. */
    if (elapsed > 200000)
        elapsed = 200000;
    __sync_fetch_and_add(&hit->window->cost, elapsed);
    add_cost(profile, elapsed);
}

/* Probes that linger stay armed until each hold has been released. */
INLINE void add_holds(const struct hit *hit, s64 count)
{
    __sync_fetch_and_add(&hit->window->holds, count);
}

INLINE u64 register_at(const struct cpu_registers *registers, u8 offset)
{
    u64 value = 0;
    if (offset != NO_REGISTER)
        bpf_probe_read_kernel(&value, sizeof(value), (const char *)registers + offset);
    return value;
}

/* `number` must be a constant, or have a bound that the verifier can see. */
INLINE u64 probe_argument(const struct hit *hit, const struct cpu_registers *registers, u32 number)
{
    const struct argument *argument = &hit->site->arguments[number];
    u64 value = register_at(registers, argument->base) + argument->offset;
    if (argument->size == 8 && !argument->scale)
        return value;
    u64 bytes = argument->size < 0 ? -argument->size : argument->size;
    if (!bytes)
        return 0;
    OPAQUE(bytes);
    if (bytes > 8)
        return 0;
    if (argument->scale) {
        u64 address = value + register_at(registers, argument->index) * argument->scale;
        bpf_probe_read_user(&value, bytes, address);
    }
    u64 unused_bits = 64 - 8 * bytes;
    value <<= unused_bits;
    return argument->size < 0 ? (s64)value >> unused_bits : value >> unused_bits;
}

/* Where the call's return address is, or was. It tells a call from those nested in it. */
INLINE u64 probe_frame(const struct hit *hit, const struct cpu_registers *registers)
{
    return STACK_POINTER(registers) + hit->site->sp_moved;
}

INLINE u64 probe_caller(const struct hit *hit, const struct cpu_registers *registers)
{
    if (hit->site->returning)
        return PROGRAM_COUNTER(registers);
    u64 slot = probe_frame(hit, registers), address = word_at(slot);
    return address && address == uprobe_page(hit->target.task) ? displaced_return_address(slot)
                                                               : address;
}

/* What to add to an ELF address of the probed binary. Not for return probes. */
INLINE u64 probe_bias(const struct hit *hit, const struct cpu_registers *registers)
{
    return PROGRAM_COUNTER(registers) - hit->site->address;
}

/* A thread can be preempted in a uprobe program, so a walk for each CPU is not enough. One for
 * each thread would have to be allocated, which can fail, and would cost a large program dearly.
 * So a thread borrows one for as long as it walks. */
#define SPARE_WALKS 128

struct spare_walk {
    struct walk walk;
    u64 taken;
};
MAP(spare_walks, MAP_ARRAY, u32, struct spare_walk, SPARE_WALKS, 0);
HELPER(8, u32, bpf_get_processor, void);

CALLBACK long try_spare_walk(u32 attempt, u32 *index)
{
    struct spare_walk *spare = array_entry(&spare_walks, *index % SPARE_WALKS);
    if (spare && !__sync_lock_test_and_set(&spare->taken, 1))
        return 1;
    *index += 1;
    return 0;
}

VERIFIED_ONCE int take_spare_walk(void)
{
    u32 first = bpf_get_processor(), index = first;
    if (!try_spare_walk(0, &index))
        bpf_loop(SPARE_WALKS - 1, try_spare_walk, &index, 0);
    return index - first < SPARE_WALKS ? index % SPARE_WALKS : SPARE_WALKS;
}

/* NULL if all are taken. */
INLINE struct walk *claim_walk(void)
{
    return array_entry(&spare_walks, take_spare_walk());
}

INLINE void release_walk(struct walk *walk)
{
    *(volatile u64 *)&((struct spare_walk *)walk)->taken = 0;
}

/* Starts the definition of a program that calls `probe_stack`. The attached one jumps to it. */
#define WALKING_PROBE(name, registers)                                                             \
    BODY_SLOT(name);                                                                               \
    SEC("uprobe") int name(struct cpu_registers *context)                                          \
    {                                                                                              \
        bpf_tail_call(context, &name##_slot, 0);                                                   \
        return 0;                                                                                  \
    }                                                                                              \
    SEC("uprobe") int name##_body(struct cpu_registers *registers)

/* A stack key, or STACK_LOST. In a return probe the leaf is the caller. */
INLINE u64 probe_stack_under(const struct hit *hit, u64 leaf)
{
    struct walk *walk = claim_walk();
    if (!walk)
        return STACK_LOST;
    walk->probed = true;
    walk->returned = hit->site->returning;
    walk->leaf = leaf;
    u64 stack = capture_stack(walk, &hit->target, 0);
    release_walk(walk);
    return stack;
}

INLINE u64 probe_stack(const struct hit *hit)
{
    return probe_stack_under(hit, 0);
}
