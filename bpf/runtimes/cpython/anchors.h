/* Finds the native frames that are calls of CPython's loop. Each leaves an anchor in its frame: a
 * `cframe`, or since 3.12 an entry frame. */
#pragma once

#include "runtimes/cpython/layout.h"

#define MAX_STACK_BYTES (8 << 20)

/* Anchors that are not linked to each other are listed among the frames, where a deferred walk
 * keeps them, but they are no part of the stack's key. Such a note holds the index of the next one
 * above the address. */
INLINE void push_anchor(struct walk *walk, u64 address)
{
    struct python_calls *calls = PY_CALLS(walk);
    u64 index = walk->stack.depth;
    if (calls->anchor == NO_ANCHOR) {
        calls->anchor = address;
    } else if (index <= MAX_INTERPRETED_DEPTH) {
        *frame_at(walk, index) = FRAME_TAG(FRAME_NOTE) | (address & ADDRESS_MASK);
        walk->stack.depth = index + 1;
        if (calls->next_anchor)
            *frame_at(walk, calls->last_anchor) |= index << ADDRESS_BITS;
        else
            calls->next_anchor = index;
        calls->last_anchor = index;
    }
}

/* Moves on to the next anchor. False if this one stood for no call. */
INLINE bool pass_anchor(struct walk *walk)
{
    struct python_calls *calls = PY_CALLS(walk);
    u64 link = calls->anchor + calls->anchor_link;
    calls->anchor = NO_ANCHOR;
    if (calls->next_anchor) {
        u64 word = *frame_at(walk, calls->next_anchor);
        calls->anchor = word & ADDRESS_MASK;
        calls->next_anchor = (word ^ FRAME_TAG(FRAME_NOTE)) >> ADDRESS_BITS;
    } else if (calls->anchor_link) {
        u64 next = window_word(&walk->window, link);
        /* The last of the linked ones stands for no call. */
        if ((!window_holds(&walk->window, link, 0) && !read_word(link, &next)) || !next)
            return false;
        calls->anchor = next;
    }
    return true;
}

INLINE bool in_python_loop(const struct walk *walk, u64 frame)
{
    return in_range(PY_CALLS(walk)->loop[0], frame) || in_range(PY_CALLS(walk)->loop[1], frame);
}

/* Notes where the stack has calls of the loop that no thread state accounts for. */
INLINE void note_unexplained(struct walk *walk)
{
    struct range *calls = &PY_CALLS(walk)->unexplained;
    if (!calls->size)
        calls->start = walk->last_sp;
    if (walk->registers[REGISTER_SP] - calls->start < MAX_STACK_BYTES)
        calls->size = walk->registers[REGISTER_SP] - calls->start;
}

/* Only the interpreter's own frames get here. Greenlet links a `cframe` of its own, which stands
 * for no call. */
INLINE void mark_python_call(struct walk *walk)
{
    u64 anchor = PY_CALLS(walk)->anchor;
    if (anchor < walk->last_sp || anchor >= walk->registers[REGISTER_SP]) {
        if (in_python_loop(walk, walk->site.frame))
            note_unexplained(walk);
    } else if (is_in_file(walk->site.frame) && pass_anchor(walk)) {
        mark_loop_call(walk, PYTHON_WALKER);
    }
}

CALLBACK long mark_outer_call(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    return !in_range(PY_CALLS(walk)->stack, PY_CALLS(walk)->anchor) || !pass_anchor(walk) ||
           !push_frame(walk, FRAME_TAG(FRAME_LOOP_CALL) | PY_BINARY(walk).module);
}

VERIFIED_ONCE int mark_remaining_calls(struct walk *walk)
{
    return walk && bpf_loop(MAX_FRAMES, mark_outer_call, &walk, 0);
}

/* A walk of a coroutine's stack ends at its first frame. The thread's own calls are outside it. */
INLINE void mark_outer_calls(struct walk *walk)
{
    if (walk->stack.ending == UNWIND_COMPLETE && !in_range(PY_CALLS(walk)->stack, walk->last_sp))
        mark_remaining_calls(walk);
}
