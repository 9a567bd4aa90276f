/* Tells CPython's GIL from other locks. */
#pragma once

#include "runtimes/cpython/layout.h"

#define PY_MAX_INTERPRETERS 256

struct gil_search {
    const struct python *py;
    u64 interpreter;
    u64 address;
    bool found;
};

CALLBACK long try_own_gil(u32 index, struct gil_search *search)
{
    search->found = search->address - search->interpreter < search->py->interpreter_bytes;
    if (!search->found)
        search->interpreter = word_at(search->interpreter + search->py->next_interpreter);
    return search->found || !search->interpreter;
}

/* A GIL is made of mutexes and condition variables, and no others lie within the runtime's or an
 * interpreter's state. Since 3.12 an interpreter can have its own. */
VERIFIED_ONCE int lies_in_gil(struct walk *walk, const struct python *py, u64 address)
{
    if (!walk || !py)
        return false;
    if (address - walk->interpreted.bias - py->runtime < py->runtime_bytes)
        return true;
    struct gil_search search = {py, 0, address};
    if (py->interpreter_bytes && (search.interpreter = first_python_interpreter(walk, py)))
        bpf_loop(PY_MAX_INTERPRETERS, try_own_gil, &search, 0);
    return search.found;
}

/* In musl, a thread waits on a node on its own stack. The condition variable lists the nodes. */
#define MUSL_NODE_FUTEX 20
#define MUSL_CONDITION_HEAD 8
#define MUSL_MAX_WAITERS 1024
/* The waiting function keeps the variable's address in a register, or in the stack this far. */
#define MUSL_WAIT_WORDS 40

struct condition_search {
    struct python_walk of;
    u64 head;
    bool found;
};

CALLBACK long find_first_waiter(u32 index, struct condition_search *search)
{
    u64 previous = word_at(search->head);
    if (previous)
        search->head = previous;
    return !previous;
}

CALLBACK long try_condition(u32 index, struct condition_search *search)
{
    const u64 *registers = search->of.walk->values.words;
    u64 at = index;
    OPAQUE(at);
    u64 candidate = at < REGISTER_COUNT
                        ? registers[at]
                        : word_at(registers[REGISTER_SP] + (at - REGISTER_COUNT) * sizeof(u64));
    if (word_at(candidate + MUSL_CONDITION_HEAD) != search->head ||
        !lies_in_gil(search->of.walk, search->of.py, candidate))
        return 0;
    search->found = true;
    return 1;
}

VERIFIED_ONCE int is_musl_waiter_for_gil(struct walk *walk, const struct python *py, u64 futex)
{
    const struct cpu_registers *registers = thread_registers();
    u64 node = futex - MUSL_NODE_FUTEX;
    if (!walk || !py || !registers || node % sizeof(u64) ||
        node - STACK_POINTER(registers) >= MUSL_WAIT_WORDS * sizeof(u64))
        return false;
    to_dwarf_order(walk->values.words, registers);
    struct condition_search search = {{walk, py}, node};
    bpf_loop(MUSL_MAX_WAITERS, find_first_waiter, &search, 0);
    bpf_loop(REGISTER_COUNT + MUSL_WAIT_WORDS, try_condition, &search, 0);
    return search.found;
}

INLINE bool is_gil(struct walk *walk, const void *py, u64 address, bool waiting)
{
    return lies_in_gil(walk, py, address) || (waiting && is_musl_waiter_for_gil(walk, py, address));
}
