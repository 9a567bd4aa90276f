/* The few kernel types and helpers that we use, so that a build needs no system headers. */
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef short s16;
typedef int s32;
typedef long long s64;
typedef _Bool bool;

#define true 1
#define false 0
#define NULL ((void *)0)
#define PAGE_SIZE 4096

#define SEC(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline, unused))
#define CALLBACK static __attribute__((unused))
/* The verifier checks a global function once, not at each call. It must return a scalar and test
 * its pointer arguments for NULL. */
#define VERIFIED_ONCE __attribute__((noinline))
/* Keeps a function's stack out of its caller's: 6.1 allows nested calls 512 bytes together. */
#define OWN_FRAME static __attribute__((noinline, unused))
/* A constant that the loader sets. The verifier removes the code that it rules out. */
#define SETTING const volatile
/* Puts a type in the object's BTF, from which the loader derives its numpy dtype. */
#define EXPORT(kind, name) const kind name *const exported_##name __attribute__((used)) = NULL
/* Hides a value from the optimiser, which would drop or move a bound that the verifier needs. */
#define OPAQUE(value) asm volatile("" : "+r"(value))
/* A global function can return no pointer. Read back from `word` in a map, one is a number. */
#define AS_NUMBER(pointer, word)                                                                   \
    (*(volatile u64 *)&(word) = (u64)(pointer), *(volatile u64 *)&(word))

/* Reading user memory needs a GPL-compatible licence. */
char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* libbpf reads map definitions from these member types. */
#define MAP_NUMBER(name, number) int(*name)[number]
#define MAP(name, map_type, key_type, value_type, entries, flags)                                  \
    struct {                                                                                       \
        MAP_NUMBER(type, map_type);                                                                \
        MAP_NUMBER(max_entries, entries);                                                          \
        MAP_NUMBER(map_flags, flags);                                                              \
        key_type *key;                                                                             \
        value_type *value;                                                                         \
    } name SEC(".maps")
#define RING(name, bytes)                                                                          \
    struct {                                                                                       \
        MAP_NUMBER(type, MAP_RINGBUF);                                                             \
        MAP_NUMBER(max_entries, bytes);                                                            \
    } name SEC(".maps")

/* A variable that the loader sees as a mappable array of one entry, and shares like any map. */
#define GLOBAL(type, name) type name SEC(".data." #name)

/* Holds the program NAME_body, which walks stacks and is reached by a tail call. The loader builds
 * it with the walkers that the targets need, and swaps it when they come to need another. */
#define BODY_SLOT(name) MAP(name##_slot, MAP_PROG_ARRAY, u32, u32, 1, 0)

/* The numbers below are from include/uapi/linux/bpf.h. */
enum {
    MAP_HASH = 1,
    MAP_ARRAY = 2,
    MAP_PROG_ARRAY = 3,
    MAP_PERCPU_ARRAY = 6,
    MAP_CGROUP_ARRAY = 8,
    MAP_LRU_HASH = 9,
    MAP_RINGBUF = 27,
    MAP_TASK_STORAGE = 29,
};
enum {
    NO_PREALLOC = 1,
    MMAPABLE = 1 << 10,
    UPDATE_ANY = 0,
    UPDATE_NOEXIST = 1,
    RING_NO_WAKEUP = 1,
    RING_FORCE_WAKEUP = 2,
    RING_AVAILABLE_DATA = 0,
    RING_SIZE = 1,
    STORAGE_CREATE = 1,
};

struct task_struct;

#define HELPER(number, result, name, ...)                                                          \
    static result (*const name)(__VA_ARGS__) __attribute__((unused)) = (void *)number
HELPER(1, void *, bpf_map_lookup_elem, void *map, const void *key);
HELPER(2, long, bpf_map_update_elem, void *map, const void *key, const void *value, u64 flags);
HELPER(3, long, bpf_map_delete_elem, void *map, const void *key);
HELPER(5, u64, bpf_ktime_get_ns, void);
HELPER(7, u32, bpf_get_prandom_u32, void);
HELPER(12, long, bpf_tail_call, void *context, void *programs, u32 index);
HELPER(37, long, bpf_current_task_under_cgroup, void *map, u32 index);
HELPER(67, long, bpf_get_stack, void *context, void *buffer, u32 size, u64 flags);
HELPER(80, u64, bpf_get_current_cgroup_id, void);
HELPER(112, long, bpf_probe_read_user, void *to, u32 size, u64 from);
HELPER(113, long, bpf_probe_read_kernel, void *to, u32 size, const void *from);
HELPER(114, long, bpf_probe_read_user_str, void *to, u32 size, u64 from);
HELPER(130, long, bpf_ringbuf_output, void *ring, void *data, u64 size, u64 flags);
HELPER(131, void *, bpf_ringbuf_reserve, void *ring, u64 size, u64 flags);
HELPER(132, void, bpf_ringbuf_submit, void *data, u64 flags);
HELPER(133, void, bpf_ringbuf_discard, void *data, u64 flags);
HELPER(134, u64, bpf_ringbuf_query, void *ring, u64 what);
HELPER(156, void *, bpf_task_storage_get, void *map, struct task_struct *task, void *value,
       u64 flags);
HELPER(158, struct task_struct *, bpf_get_current_task_btf, void);
HELPER(164, long, bpf_for_each_map_elem, void *map, void *callback, void *context, u64 flags);
HELPER(174, u64, bpf_get_attach_cookie, void *context);
HELPER(175, void *, bpf_task_pt_regs, struct task_struct *task);
HELPER(181, long, bpf_loop, u32 count, void *callback, void *context, u64 flags);

/* libbpf relocates the members of these structs to the running kernel's offsets. One that is
 * reached through a pointer must be listed in ebpfprof/capture/kernel/kernel_types.py. */
#define RELOCATED __attribute__((preserve_access_index))

/* Reads a member through a pointer that the verifier does not know the type of. */
#define KERNEL_READ(member)                                                                        \
    ({                                                                                             \
        typeof(member) value_;                                                                     \
        bpf_probe_read_kernel(&value_, sizeof(value_), &(member));                                 \
        value_;                                                                                    \
    })

#define KERNEL_HAS(member) __builtin_preserve_field_info(member, 2 /* BPF_FIELD_EXISTS */)
#define KERNEL_ENUM_HAS(type, name) __builtin_preserve_enum_value(*(type *)name, 0)
#define KERNEL_ENUM(type, name) __builtin_preserve_enum_value(*(type *)name, 1)

struct upid {
    int nr;
    void *ns;
};

struct pid {
    unsigned int level;
    struct upid numbers[1];
} RELOCATED;

struct xol_area {
    unsigned long vaddr;
} RELOCATED;

struct uprobes_state {
    struct xol_area *xol_area;
} RELOCATED;

struct maple_tree {
    void *ma_root;
} RELOCATED;

struct file {
    void *f_inode;
} RELOCATED;

struct vm_area_struct {
    unsigned long vm_start;
    unsigned long vm_end;
    unsigned long vm_flags;
    unsigned long vm_pgoff;
    struct mm_struct *vm_mm;
    struct file *vm_file;
    void *vm_private_data;
} RELOCATED;

struct mm_struct {
    struct maple_tree mm_mt;
    unsigned long start_code;
    unsigned long start_stack;
    struct uprobes_state uprobes_state;
} RELOCATED;

struct return_instance {
    unsigned long stack;
    unsigned long orig_ret_vaddr;
    struct return_instance *next;
} RELOCATED;

struct uprobe_task {
    unsigned long xol_vaddr;
    unsigned long vaddr;
    struct return_instance *return_instances;
} RELOCATED;

struct kernfs_node {
    u64 id;
} RELOCATED;

struct cgroup {
    struct kernfs_node *kn;
} RELOCATED;

struct cgroup_subsys_state {
    struct cgroup *cgroup;
} RELOCATED;

struct css_set {
    struct cgroup_subsys_state *subsys[1];
} RELOCATED;

enum cgroup_subsys_id {
    pids_cgrp_id = 1
};

/* It defines `struct thread_struct` too. */
#include "arch/x86_64.h"

#define PF_EXITING 4

struct signal_struct {
    struct {
        int counter;
    } RELOCATED live; /* the threads that have not begun to exit */
    int group_exit_code;
    unsigned long maxrss;
    struct mm_struct *oom_mm;
} RELOCATED;

struct task_struct {
    unsigned int __state;
    unsigned int flags;
    unsigned int ptrace;
    unsigned int on_cpu; /* an int or a u8: libbpf adapts a load only if both are unsigned */
    struct {
        u64 sum_exec_runtime;
    } RELOCATED se;
    struct {
        u64 run_delay;
    } RELOCATED sched_info;
    unsigned long nvcsw, nivcsw, min_flt, maj_flt;
    u64 start_time;
    int pid;
    int tgid;
    struct task_struct *group_leader;
    struct pid *thread_pid;
    struct signal_struct *signal;
    char comm[16];
    struct mm_struct *mm;
    struct completion *vfork_done;
    struct css_set *cgroups;
    struct uprobe_task *utask;
    struct thread_struct thread;
} RELOCATED;

/* The context of a task iterator. */
struct bpf_iter__task {
    void *meta;
    struct task_struct *task;
};

/* The context of a perf event program. */
struct bpf_perf_event_data {
    struct cpu_registers registers;
    u64 sample_period;
    u64 address;
};

/* The context of a raw tracepoint, and of the programs that the collector runs by hand. */
struct raw_arguments {
    u64 values[4];
};

/* The value for a new entry of a map, which is then filled in place. The verifier of 6.1 takes a
 * value only from a map or from the stack, which is small. */
GLOBAL(
    struct { u64 words[2048]; }, zeros);

INLINE void *array_entry(void *map, u32 index)
{
    return bpf_map_lookup_elem(map, &index);
}

/* Sets an entry of a hash map to zeros and returns it. NULL if the map is full. */
INLINE void *reset_entry(void *map, const void *key)
{
    return bpf_map_update_elem(map, key, &zeros, UPDATE_ANY) ? NULL : bpf_map_lookup_elem(map, key);
}

/* The entry of a hash map, which is inserted with zeros if need be. NULL if the map is full. */
INLINE void *lookup_or_insert(void *map, const void *key)
{
    void *entry = bpf_map_lookup_elem(map, key);
    if (entry)
        return entry;
    bpf_map_update_elem(map, key, &zeros, UPDATE_NOEXIST);
    return bpf_map_lookup_elem(map, key);
}
