/* Computes the fields of a collector's events from a runtime's registers and memory. The
 * instructions come from ebpfprof/capture/runtimes/gc/values.py, so a runtime needs no BPF of its
 * own. */
#pragma once

#include "include/uprobe.h"

/* What could not be read, or does not apply. It spreads through every operation. */
#define ABSENT (1ull << ABSENT_BIT)
enum gc_word {
    ABSENT_BIT = 63
};
EXPORT(enum, gc_word);
#define MAX_INSTRUCTIONS 16384
#define MAX_OPERANDS 16
#define MAX_LOCALS 32

enum gc_operation {
    OP_CONSTANT,
    OP_ARGUMENT,
    OP_REGISTER,
    OP_SYMBOL,
    OP_THREAD_POINTER,
    OP_LOCAL,
    /* Of one operand */
    OP_LOAD,
    OP_RECALL,
    OP_SAVE,
    OP_SET,
    OP_GUARD,
    /* Of two */
    OP_REMEMBER,
    OP_OTHERWISE,
    OP_WHEN,
    OP_ADD,
    OP_SUBTRACT,
    OP_MULTIPLY,
    OP_AND,
    OP_OR,
    OP_LEFT,
    OP_RIGHT,
    OP_LESS,
    OP_EQUAL,
};
EXPORT(enum, gc_operation);

/* These fields go unchanged into `struct gc_event`. From `heap_bytes` on they are readings, which
 * are sent less often. */
#define SENT_FIELDS                                                                                \
    started, collections, ended, reclaimed_objects, owner, extra, counted_bytes, heap_bytes,       \
        live_bytes, total_bytes, total_objects

/* What OP_SET can set. ebpfprof/capture/runtimes/gc/events.py explains each. */
struct gc_fields {
    u64 stop, resume, cancel, trigger, deferred, generation;       /* of a pause */
    u64 class_name, class_length, bytes, objects, limit, walk_gap; /* of an allocation */
    u64 SENT_FIELDS;
};
#define FIELD_COUNT (sizeof(struct gc_fields) / sizeof(u64))
#define FIELD_INDEX(name) (__builtin_offsetof(struct gc_fields, name) / sizeof(u64))

struct instruction {
    u64 operation;
    u64 operand;
};
MAP(gc_code, MAP_ARRAY, u32, struct instruction, MAX_INSTRUCTIONS, 0);

struct memory_key {
    u64 epoch;
    u64 name;
    u64 key;
};
MAP(gc_memory, MAP_LRU_HASH, struct memory_key, u64, 16384, 0);

struct evaluation {
    struct cpu_registers registers;
    struct probe_site site;
    u64 epoch; /* the process and the window: within one, no call is missed */
    u32 next;
    u32 end;
    u64 depth;
    u64 operands[MAX_OPERANDS];
    u64 locals[MAX_LOCALS]; /* values that are used again */
    struct gc_fields fields;
};

INLINE u64 *operand(struct evaluation *evaluation, u64 index)
{
    OPAQUE(index);
    return &evaluation->operands[index % MAX_OPERANDS];
}

INLINE u64 source_value(struct evaluation *evaluation, const struct instruction *instruction)
{
    struct hit hit = {.site = &evaluation->site};
    u64 number = instruction->operand;
    OPAQUE(number);
    switch (instruction->operation) {
    case OP_ARGUMENT:
        return number < MAX_ARGUMENTS ? probe_argument(&hit, &evaluation->registers, number) : 0;
    case OP_REGISTER:
        return register_at(&evaluation->registers, number);
    case OP_SYMBOL:
        return number + probe_bias(&hit, &evaluation->registers);
    case OP_THREAD_POINTER:
        return THREAD_POINTER(bpf_get_current_task_btf());
    case OP_LOCAL:
        return evaluation->locals[number % MAX_LOCALS];
    }
    return number;
}

INLINE u64 combine(u64 operation, u64 left, u64 right)
{
    if (operation == OP_OTHERWISE)
        return left == ABSENT ? right : left;
    if (left == ABSENT || right == ABSENT)
        return ABSENT;
    switch (operation) {
    case OP_WHEN:
        return right ? left : ABSENT;
    case OP_ADD:
        return left + right;
    case OP_SUBTRACT:
        return left - right;
    case OP_MULTIPLY:
        return left * right;
    case OP_AND:
        return left & right;
    case OP_OR:
        return left | right;
    case OP_LEFT:
        return right < 64 ? left << right : 0;
    case OP_RIGHT:
        return right < 64 ? left >> right : 0;
    case OP_LESS:
        return (s64)left < (s64)right;
    }
    return left == right;
}

INLINE u64 load_or_absent(u64 address, u64 size)
{
    u64 value = 0;
    OPAQUE(size);
    if (address == ABSENT || size > sizeof(value) || bpf_probe_read_user(&value, size, address))
        return ABSENT;
    return value;
}

/* Returns 1 after the last instruction. */
VERIFIED_ONCE int evaluate_next(struct evaluation *evaluation)
{
    if (!evaluation || evaluation->next >= evaluation->end)
        return 1;
    struct instruction *instruction = array_entry(&gc_code, evaluation->next++);
    if (!instruction)
        return 1;
    u64 operation = instruction->operation, number = instruction->operand;
    if (operation < OP_LOAD) {
        u64 value = source_value(evaluation, instruction);
        *operand(evaluation, ++evaluation->depth) = value;
        return 0;
    }
    u64 *top = operand(evaluation, evaluation->depth);
    struct memory_key key = {evaluation->epoch, number, *top};
    if (operation == OP_LOAD) {
        *top = load_or_absent(*top, number);
        return 0;
    }
    if (operation == OP_RECALL) {
        u64 *remembered = bpf_map_lookup_elem(&gc_memory, &key);
        *top = remembered ? *remembered : ABSENT;
        return 0;
    }
    if (operation == OP_SAVE) {
        OPAQUE(number);
        evaluation->locals[number % MAX_LOCALS] = *top;
        return 0;
    }
    u64 *below = operand(evaluation, --evaluation->depth);
    OPAQUE(number);
    if (operation == OP_SET) {
        if (number < FIELD_COUNT && *top != ABSENT)
            ((u64 *)&evaluation->fields)[number] = *top;
    } else if (operation == OP_GUARD) {
        if (!*top || *top == ABSENT)
            evaluation->next += number;
    } else if (operation == OP_REMEMBER) {
        u64 *remembered = bpf_map_lookup_elem(&gc_memory, &key);
        u64 value = *below; /* 6.1 takes a map's keys and values from the stack alone. */
        if (remembered)
            *remembered = value;
        else if (*top != ABSENT)
            bpf_map_update_elem(&gc_memory, &key, &value, UPDATE_ANY);
        evaluation->depth--;
    } else {
        *below = combine(operation, *below, *top);
    }
    return 0;
}

CALLBACK long evaluate_one(u32 index, struct evaluation **evaluation)
{
    return is_over(evaluate_next(*evaluation));
}

struct gc_tag {
    u16 start, end; /* of the site's instructions in `gc_code` */
    u32 runtime;
};
EXPORT(struct, gc_tag);

VERIFIED_ONCE int evaluate(struct evaluation *evaluation)
{
    if (!evaluation)
        return 0;
#pragma unroll
    for (int i = 0; i < FIELD_COUNT; i++)
        ((u64 *)&evaluation->fields)[i] = ABSENT;
    evaluation->next = TAG_AS(gc_tag, evaluation->site.tag).start;
    evaluation->end = TAG_AS(gc_tag, evaluation->site.tag).end;
    bpf_loop(MAX_INSTRUCTIONS, evaluate_one, &evaluation, 0);
    return 0;
}
