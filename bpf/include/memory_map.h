/* Reads a process's memory map, which is a maple tree: see include/linux/maple_tree.h.
 *
 * bpf_find_vma cannot list mappings, fails while the map is locked, and works once in an interrupt.
 * This takes no lock, so each mapping that it finds is checked against what was asked for. */
#pragma once

#include "include/kernel.h"

#define MAPLE_NODE_BYTES 256
#define MAPLE_TYPE(node) ((node) >> 3 & 15)
#define MAPLE_LEAF 1
#define MAPLE_BRANCH_WITH_GAPS 3
#define MAPLE_SLOTS 16
#define MAPLE_SLOTS_WITH_GAPS 10
#define MAPLE_HEIGHT 8
#define VM_EXEC 4

/* A mapping's file and its first page in it. The vDSO has no file, but a struct of the kernel's. */
struct mapping_source {
    u64 object;
    u64 page;
};

struct map_cursor {
    u64 mm;      /* the kernel's address of the process's `struct mm_struct` */
    u64 address; /* that is being looked up */
    u64 node;    /* the next one on the way down, or 0 for the root */
    u64 last;    /* the highest address under that node */
    u64 last_step;
    u64 words[MAPLE_NODE_BYTES / 8];
    /* The mapping that was found. */
    u64 start, end;
    struct mapping_source source;
    u64 flags;
};

enum map_step {
    MAP_STEP_ON,
    MAP_STEP_FOUND,
    MAP_STEP_OVER
};

INLINE void start_cursor(struct map_cursor *cursor, u64 mm, u64 address)
{
    cursor->mm = mm;
    cursor->address = address;
    cursor->node = cursor->start = 0;
}

INLINE enum map_step take_mapping(struct map_cursor *cursor, struct vm_area_struct *vma,
                                  struct mm_struct *mm)
{
    u64 address = cursor->address;
    cursor->node = 0;
    if (cursor->last < address || cursor->last == ~0ull)
        return MAP_STEP_OVER;
    cursor->address = cursor->last + 1;
    if (!vma)
        return MAP_STEP_ON;
    cursor->start = KERNEL_READ(vma->vm_start);
    cursor->end = KERNEL_READ(vma->vm_end);
    if (KERNEL_READ(vma->vm_mm) != mm || address < cursor->start || address >= cursor->end)
        return MAP_STEP_OVER;
    struct file *file = KERNEL_READ(vma->vm_file);
    cursor->source.object =
        (u64)(file ? KERNEL_READ(file->f_inode) : KERNEL_READ(vma->vm_private_data));
    cursor->source.page = file ? KERNEL_READ(vma->vm_pgoff) : 0;
    cursor->flags = KERNEL_READ(vma->vm_flags);
    return MAP_STEP_FOUND;
}

/* Goes down one level. Repeated, it finds every mapping from `address` on, in order. */
VERIFIED_ONCE int step_through_map(struct map_cursor *cursor)
{
    if (!cursor)
        return MAP_STEP_OVER;
    struct mm_struct *mm = (struct mm_struct *)cursor->mm;
    if (!KERNEL_HAS(mm->mm_mt))
        return MAP_STEP_OVER;
    if (!cursor->node) {
        cursor->node = (u64)KERNEL_READ(mm->mm_mt.ma_root);
        cursor->last = ~0ull;
    }
    u64 type = MAPLE_TYPE(cursor->node);
    if (type < MAPLE_LEAF || type > MAPLE_BRANCH_WITH_GAPS ||
        bpf_probe_read_kernel(cursor->words, MAPLE_NODE_BYTES,
                              (void *)(cursor->node & -(u64)MAPLE_NODE_BYTES)))
        return MAP_STEP_OVER;

    /* A node is its parent, the highest address of each slot but the last, and the slots. */
    u64 slots = type == MAPLE_BRANCH_WITH_GAPS ? MAPLE_SLOTS_WITH_GAPS : MAPLE_SLOTS, slot;
    for (slot = 0; slot < slots - 1; slot++) {
        if (cursor->words[1 + slot] >= cursor->address) {
            cursor->last = cursor->words[1 + slot];
            break;
        }
    }
    cursor->node = cursor->words[slots + slot];
    if (type == MAPLE_LEAF)
        return take_mapping(cursor, (struct vm_area_struct *)cursor->node, mm);
    return cursor->node ? MAP_STEP_ON : MAP_STEP_OVER;
}

CALLBACK long descend_map(u32 level, struct map_cursor **cursor)
{
    int step = (*cursor)->last_step = step_through_map(*cursor);
    if (step == MAP_STEP_ON && (*cursor)->node)
        return 0;
    return 1;
}

/* MAP_STEP_FOUND if a mapping holds the address, MAP_STEP_ON if none does. */
INLINE enum map_step look_up_address(struct map_cursor *cursor, u64 mm, u64 address)
{
    start_cursor(cursor, mm, address);
    struct map_cursor *context = cursor;
    bpf_loop(MAPLE_HEIGHT, descend_map, &context, 0);
    return cursor->node ? MAP_STEP_OVER : cursor->last_step;
}
