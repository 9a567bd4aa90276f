/* Finds the thread states that are running on this thread.
 *
 * A state's thread id only tells who made it. A thread may have a state in each interpreter, run
 * one that another thread made, or call from one into another. But a state runs on the thread
 * whose stack holds its innermost anchor.
 *
 * A walk first tries a guess. All states are searched only if the native frames then show a call of
 * the loop that the guess does not explain. */
#pragma once

#include "runtimes/cpython/anchors.h"
#include "unwind/thread_stack.h"

#define PY_MAX_THREADS 4096
/* For all states together, so that lists that run in a circle cannot hold the CPU. */
#define PY_MAX_PASSED_FRAMES 16384

/* The part of the thread's own stack that may be in use. It is all of it, if the thread runs on
 * another just now, such as a coroutine's. */
VERIFIED_ONCE int find_own_stack(struct walk *walk)
{
    if (!walk)
        return 0;
    struct range *stack = &PY_CALLS(walk)->stack;
    u64 sp = walk->registers[REGISTER_SP];
    *stack = (struct range){walk->stack_top - MAIN_STACK_BYTES, MAIN_STACK_BYTES};
    if (!walk->in_main_thread)
        stack->size = 0;
    if (!in_range(*stack, sp)) {
        find_stack_block(walk);
        if (walk->stack_block.size)
            *stack = walk->stack_block;
    }
    if (in_range(*stack, sp))
        *stack = (struct range){sp, stack->start + stack->size - sp};
    return 0;
}

/* On another stack, only a walk of the native frames can tell. */
INLINE bool is_own_anchor(const struct walk *walk, u64 anchor)
{
    return in_range(PY_CALLS(walk)->stack, anchor) || in_range(PY_CALLS(walk)->missed, anchor);
}

/* Of the thread state that `read_python_state` read last. */
INLINE u64 state_word(const struct walk *walk, u64 offset)
{
    u64 index = offset / 8;
    OPAQUE(index);
    return walk->code.words[index % CHUNK_WORDS];
}

/* Sets `next` to a state's innermost frame, which may be 0, and before 3.12 to its anchor. */
VERIFIED_ONCE int read_python_state(struct walk *walk, const struct python *py, u64 state)
{
    if (!walk || !py)
        return false;
    u64 size = (py->thread_cframe ? py->thread_cframe : py->thread_id) + 8;
    OPAQUE(size);
    if (size > CHUNK_BYTES || read_memory(walk->code.words, size, state))
        return false;
    struct python_cursor *next = &PY_THREAD(walk)->next;
    *next = (struct python_cursor){state_word(walk, py->thread_frame), NO_ANCHOR};
    if (py->thread_cframe) {
        next->anchor = state_word(walk, py->thread_cframe);
        if (!is_own_anchor(walk, next->anchor))
            next->frame = 0;
        else if (!py->thread_frame)
            next->frame = word_at(next->anchor + py->cframe_frame);
    }
    return true;
}

CALLBACK long pass_python_frame(u32 index, struct python_walk *of)
{
    u64 *frame = &PY_THREAD(of->walk)->next.anchor;
    if (++PY_THREAD(of->walk)->passed >= PY_MAX_PASSED_FRAMES) {
        of->walk->interpreted.ending = UNWIND_TOO_DEEP;
        *frame = 0;
        return 1;
    }
    const u8 *copy = read_python_frame(of->walk, of->py, *frame);
    if (copy && is_entry_from_c(of->py, copy))
        return 1;
    *frame = copy ? MEMBER(u64, copy, of->py->frame_previous) : 0;
    return !*frame;
}

/* Since 3.12 the anchor of `next` is the entry frame that ends its run. */
INLINE void find_entry_frame(struct walk *walk, const struct python *py)
{
    if (py->minor < 12 || !PY_THREAD(walk)->next.frame)
        return;
    struct python_walk of = {walk, py};
    PY_THREAD(walk)->next.anchor = PY_THREAD(walk)->next.frame;
    bpf_loop(PY_MAX_PASSED_FRAMES, pass_python_frame, &of, 0);
}

INLINE struct python_cursor *cursor_at(struct walk *walk, u64 index)
{
    OPAQUE(index);
    return &PY_THREAD(walk)->cursors[index % PY_MAX_NESTED];
}

/* Gives a state the only cursor, unless it has no frame or is known to run elsewhere. */
INLINE bool take_guess(struct walk *walk, const struct python *py, u64 state)
{
    if (!state || !read_python_state(walk, py, state) || !PY_THREAD(walk)->next.frame)
        return false;
    PY_THREAD(walk)->cursors[0] = PY_THREAD(walk)->next;
    PY_THREAD(walk)->count = 1;
    return true;
}

/* CPython keeps a thread's first state under a pthread key. glibc has the first keys' values in the
 * control block, each after an odd sequence number. */
#define GLIBC_KEY_VALUES 0x310
#define GLIBC_KEYS 32

CALLBACK long try_key_value(u32 index, struct python_walk *of)
{
    struct walk *walk = of->walk;
    u64 self = thread_pointer();
    u64 at = self + GLIBC_KEY_VALUES + index * 16;
    if (!look_at(&walk->window, at, 16, REACH_AHEAD))
        return 1;
    u64 state = window_word(&walk->window, at + 8);
    if (window_word(&walk->window, at) % 2 == 0 || !take_guess(walk, of->py, state))
        return 0;
    /* Without a `cframe`, nothing has been checked yet. A list of interpreters that is not where
     * it should be is left for the search to report. */
    if ((!of->py->thread_cframe && state_word(walk, of->py->thread_id) != self) ||
        !word_at(first_python_interpreter(walk, of->py) + of->py->first_thread)) {
        PY_THREAD(walk)->count = 0;
        return 0;
    }
    cache_put(&thread_states, thread_key(walk), state);
    return 1;
}

VERIFIED_ONCE int guess_python_state(struct walk *walk, const struct python *py)
{
    struct python_walk of = {walk, py};
    if (walk && py && !take_guess(walk, py, cache_get(&thread_states, thread_key(walk), 0)))
        bpf_loop(GLIBC_KEYS, try_key_value, &of, 0);
    return 0;
}

struct python_search {
    struct python_walk of;
    u64 interpreter;
    u64 state;
};

CALLBACK long try_python_state(u32 index, struct python_search *search)
{
    struct walk *walk = search->of.walk;
    const struct python *py = search->of.py;
    u64 state = search->state;
    if (!state) {
        search->interpreter = word_at(search->interpreter + py->next_interpreter);
        search->state = word_at(search->interpreter + py->first_thread);
        return !search->interpreter;
    }
    if (!read_python_state(walk, py, state) ||
        state_word(walk, py->thread_interpreter) != search->interpreter) {
        /* The first state is checked against a known value. A later one may just have ended. */
        if (!index)
            walk->interpreted.ending = UNWIND_RUNTIME_ERROR;
        search->state = 0;
        return !index;
    }
    search->state = state_word(walk, py->next_thread);
    struct python_thread *thread = PY_THREAD(walk);
    find_entry_frame(walk, py);
    if (thread->next.frame && is_own_anchor(walk, thread->next.anchor)) {
        *cursor_at(walk, thread->count++) = thread->next;
        thread->found = state;
    }
    return 0;
}

/* Gives each state that runs on this thread a cursor. */
VERIFIED_ONCE int search_python_states(struct walk *walk, const struct python *py)
{
    if (!walk || !py)
        return 0;
    struct python_thread *thread = PY_THREAD(walk);
    struct python_search search = {{walk, py}, first_python_interpreter(walk, py)};
    if (!search.interpreter)
        return 0;
    if (read_memory(&search.state, sizeof(u64), search.interpreter + py->first_thread))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    bpf_loop(PY_MAX_THREADS, try_python_state, &search, 0);
    cache_put(&thread_states, thread_key(walk), thread->count == 1 ? thread->found : 0);
    if (thread->count > PY_MAX_NESTED) {
        thread->count = 0;
        walk->interpreted.ending = UNWIND_TOO_DEEP;
    }
    return 0;
}

CALLBACK long compare_cursor(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    struct python_cursor *best = cursor_at(walk, PY_THREAD(walk)->current);
    struct python_cursor *other = cursor_at(walk, index);
    u64 sp = walk->registers[REGISTER_SP];
    if (other->frame && (!best->frame || other->anchor - sp < best->anchor - sp))
        PY_THREAD(walk)->current = index;
    return 0;
}

/* The walk goes on in the state whose next run is the innermost. */
VERIFIED_ONCE int choose_python_state(struct walk *walk)
{
    if (!walk)
        return 0;
    struct walk *context = walk;
    bpf_loop(PY_THREAD(walk)->count, compare_cursor, &context, 0);
    walk->interpreted.frame = cursor_at(walk, PY_THREAD(walk)->current)->frame;
    return 0;
}

/* False unless a state has a cursor. */
VERIFIED_ONCE int enter_python_states(struct walk *walk, const struct python *py)
{
    if (!walk || !py || !PY_THREAD(walk)->count)
        return false;
    PY_THREAD(walk)->current = 0;
    walk->interpreted.frame = PY_THREAD(walk)->cursors[0].frame;
    if (PY_THREAD(walk)->count > 1) {
        choose_python_state(walk);
    } else if (py->minor < 12) {
        /* Each call of the loop links a `cframe` on its native stack into a list. */
        PY_CALLS(walk)->anchor = PY_THREAD(walk)->cursors[0].anchor;
        PY_CALLS(walk)->anchor_link = py->cframe_previous;
    }
    return true;
}

/* With several states: a run of the current one has ended. */
VERIFIED_ONCE int leave_python_run(struct walk *walk, const struct python *py)
{
    if (!walk || !py)
        return 0;
    struct python_cursor *next = &PY_THREAD(walk)->next;
    next->frame = walk->interpreted.frame;
    if (py->minor < 12) {
        u64 cframe = cursor_at(walk, PY_THREAD(walk)->current)->anchor;
        push_anchor(walk, cframe);
        next->anchor = word_at(cframe + py->cframe_previous);
    }
    find_entry_frame(walk, py);
    *cursor_at(walk, PY_THREAD(walk)->current) = *next;
    return choose_python_state(walk);
}

/* After the native walk: whether to start again, with a search. */
INLINE bool missed_python_state(struct walk *walk)
{
    struct python_calls *calls = PY_CALLS(walk);
    bool saw_all = walk->stack.ending == UNWIND_COMPLETE && calls->loop[0].size;
    calls->missed = calls->unexplained;
    return !calls->too_deep &&
           (calls->missed.size || awaits_table(&walk->stack) || !(saw_all || calls->found_code));
}
