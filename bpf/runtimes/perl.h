/* Perl's frames. ebpfprof/runtimes/perl/driver.py supplies the settings.
 *
 * An interpreter has a list of stacks: one more for each sort, signal handler, tie and the like.
 * A stack is an array of contexts, which are calls, evals, loops and blocks. Each context saves the
 * statement (COP) that entered it, which gives the file and line of the next frame outwards. */
#pragma once

#include "unwind/interpreted.h"

#define PERL_WALKER 3

struct perl {
    u64 loop_start, loop_size;       /* Perl_runops_standard, as frames */
    u64 docatch_start, docatch_size; /* S_docatch, as ELF addresses */
    /* The ELF addresses of PL_curinterp and PL_thr_key, in a build with threads. */
    u64 curinterp, thr_key;
    /* PL_op and so on: offsets in an interpreter, or without threads ELF addresses. */
    u32 op, curcop, curstackinfo, top_env, start_env, main_root, eval_root;
    u8 stash_aux;  /* in a stash's body, or 0 if it follows the buckets */
    u8 slab_slots; /* where in a slab the offsets of its slots count from */
};
EXPORT(struct, perl);

/* What is the same in every supported version. The tests compare it with Perl's headers. */
enum perl_layout {
    PERL_STACK_CONTEXTS = 8,
    PERL_STACK_PREVIOUS = 16,
    PERL_STACK_TOP = 32,
    PERL_STACK_LAST = 36,
    PERL_STACK_TOP_CALL = 40,
    PERL_STACK_TYPE = 44,
    PERL_CONTEXT_BYTES = 104,
    PERL_CONTEXT_COP = 16,
    PERL_CONTEXT_RETURN = 48,
    PERL_CONTEXT_CV = 72,
    PERL_CONTEXT_EVAL_CV = 88,
    PERL_OP_TYPE = 32,
    PERL_COP_LINE = 36,
    PERL_COP_FILE = 48, /* a string, or without threads a GV */
    PERL_SLOT_OFFSET = 2,
    PERL_SLOT_OP = 8,
    PERL_SLAB_HEAD = 8,
    PERL_SV_FLAGS = 12,
    PERL_SV_BUCKETS = 16,
    PERL_CV_STASH = 32,
    PERL_CV_START = 40,
    PERL_CV_ROOT = 48,
    PERL_CV_NAME = 56, /* a GV, or a key if the CV is named */
    PERL_CV_FLAGS = 92,
    PERL_CV_DEPTH = 96,
    PERL_GV_NAME = 32,
    PERL_GV_STASH = 40,
    PERL_HV_LAST_BUCKET = 24,
    PERL_AUX_NAME_COUNT = 28,
    PERL_KEY_LENGTH = 4,
    PERL_KEY_TEXT = 8, /* then a zero, and a byte of flags */

    PERL_MAIN_STACK = 1,
    PERL_SORT_STACK = 3,
    PERL_CX_TYPE_MASK = 0xf,
    PERL_CX_SORT = 0,
    PERL_CX_BLOCK = 2,
    PERL_CX_SUB = 9,
    PERL_CX_FORMAT = 10,
    PERL_CX_EVAL = 11,
    PERL_CX_DEFER = 13,
    PERL_CX_MULTICALL = 0x10,
    PERL_CX_IN_REGEX = 0x40,
    PERL_CX_EVAL_STRING = 0x20,
    PERL_CX_EVAL_BLOCK = 0x40,
    PERL_OP_TYPE_MASK = 0x1ff,
    PERL_OP_SLABBED = 0x400,
    PERL_TYPE_GV = 9,
    PERL_TYPE_HV = 12,
    PERL_TYPE_CV = 13,
    PERL_TYPE_FORMAT = 14,
    PERL_HV_HAS_AUX = 0x2000000,
    PERL_CV_ANONYMOUS = 0x80,
    PERL_CV_NAMED = 0x8000,
    PERL_CV_LEXICAL = 0x10000,
};
EXPORT(enum, perl_layout);

/* The name of a file's GV starts with "_<". */
#define PERL_FILE_PREFIX_BYTES 2
/* Loops and blocks take steps too. */
#define PERL_MAX_STEPS (16 * MAX_FRAMES)

/* glibc keeps the values of pthread keys in blocks, each value after a sequence number. A thread's
 * control block has pointers to them. */
#define GLIBC_KEY_BLOCKS 0x510
#define GLIBC_KEYS_IN_BLOCK 32

/* What a context runs. The frames are `Kind` in ebpfprof/runtimes/perl/worker.py. */
enum perl_code {
    PERL_SUB,
    PERL_LEXICAL_SUB,
    PERL_MAIN,
    PERL_REQUIRE,
    PERL_EVAL,
    PERL_SORT,
    PERL_REGEX,
    PERL_DEFER,
    PERL_NO_FRAME,    /* a loop or a block, which belongs to the frame around it */
    PERL_NOT_RUNNING, /* a call that has yet to start, or has ended */
    PERL_IMPOSSIBLE,
};
EXPORT(enum, perl_code);
#define PERL_CODE_KINDS 16

/* What is kept for the native walk. */
struct perl_calls {
    struct range loop, docatch;
    bool found_interpreter;
    bool found_loop;
};
#define PERL_CALLS(walk) WALKER_STATE(struct perl_calls, walk, PERL_WALKER)

struct perl_cursor {
    u64 variables; /* what the offsets of PL_op and the others count from */
    u64 next_stack, contexts;
    s32 index, top_call, stack_type;
    bool innermost; /* no call has been passed yet */
    u64 cop;        /* that the next frame is at */
    u64 saved_cop;  /* by the latest context that was passed */
    /* Of the frame's sub. */
    u64 root, start, name, stash;
    bool anonymous;
    /* Of the latest frame, which the next one often shares. */
    u64 known_stash, package, package_hash;
    u64 known_file, file, file_size, file_hash;
};
#define PERL_CURSOR(walk) OVERLAY(struct perl_cursor, (walk)->scratch)

struct perl_walk {
    struct walk *walk;
    const struct perl *perl;
};

/* Any thread may point at an interpreter that now runs on another. Its innermost exception handler
 * tells, which lies on the C stack. A program that embeds Perl may call it without a handler, and
 * then only a call of the loop on this thread's stack tells. */
VERIFIED_ONCE int runs_on_this_thread(struct walk *walk, const struct perl *perl, u64 variables)
{
    if (!walk || !perl)
        return false;
    u64 handler = word_at(variables + perl->top_env);
    PERL_CURSOR(walk)->variables = variables;
    return (handler >= walk->registers[REGISTER_SP] && handler < walk->stack_top) ||
           (PERL_CALLS(walk)->found_loop && handler == variables + perl->start_env);
}

VERIFIED_ONCE int find_perl_interpreter(struct walk *walk, const struct perl *perl)
{
    if (!walk || !perl)
        return false;
    u64 bias = walk->interpreted.bias;
    if (!perl->thr_key)
        return runs_on_this_thread(walk, perl, bias);
    u32 key = word_at(bias + perl->thr_key);
    u64 block = word_at(thread_pointer() + GLIBC_KEY_BLOCKS + key / GLIBC_KEYS_IN_BLOCK * 8);
    u64 own = block ? word_at(block + key % GLIBC_KEYS_IN_BLOCK * 16 + 8) : 0;
    /* The first interpreter is found under any C library. */
    return (own && runs_on_this_thread(walk, perl, own)) ||
           runs_on_this_thread(walk, perl, word_at(bias + perl->curinterp));
}

INLINE u64 perl_variable(struct walk *walk, u32 offset)
{
    return word_at(PERL_CURSOR(walk)->variables + offset);
}

INLINE int enter_perl_stack(struct walk *walk)
{
    struct perl_cursor *at = PERL_CURSOR(walk);
    if (!at->next_stack)
        return WALK_OVER;
    if (!look_at(&walk->values, at->next_stack, PERL_STACK_TYPE + 4, REACH_AROUND))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    const u8 *copy = copy_in(&walk->values, at->next_stack);
    at->next_stack = MEMBER(u64, copy, PERL_STACK_PREVIOUS);
    at->contexts = MEMBER(u64, copy, PERL_STACK_CONTEXTS);
    at->index = MEMBER(s32, copy, PERL_STACK_TOP);
    at->top_call = MEMBER(s32, copy, PERL_STACK_TOP_CALL);
    at->stack_type = MEMBER(s32, copy, PERL_STACK_TYPE);
    if (at->index < -1 || at->index > MEMBER(s32, copy, PERL_STACK_LAST))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    return WALK_ON;
}

/* The flags of a value, whose lowest byte is its type, or 0. The `bodies` window then holds the
 * first `size` bytes of its body, which is at `*body`. */
INLINE u32 look_at_perl_value(struct walk *walk, u64 value, u64 size, u64 *body)
{
    if (!look_at(&walk->codes, value, PERL_SV_BUCKETS + 8, REACH_AROUND))
        return 0;
    const u8 *head = copy_in(&walk->codes, value);
    *body = MEMBER(u64, head, 0);
    return look_at(&walk->bodies, *body, size, REACH_AROUND) ? MEMBER(u32, head, PERL_SV_FLAGS) : 0;
}

/* Notes the sub in the cursor. Returns an `enum perl_code`. */
VERIFIED_ONCE int read_perl_sub(struct walk *walk, u64 cv)
{
    if (!walk || !cv)
        return PERL_NOT_RUNNING;
    struct perl_cursor *at = PERL_CURSOR(walk);
    u64 body = 0;
    u8 type = look_at_perl_value(walk, cv, PERL_CV_DEPTH + 4, &body);
    /* A context that is being pushed may still hold what a loop left in it. */
    if (type != PERL_TYPE_CV && type != PERL_TYPE_FORMAT)
        return at->innermost ? PERL_NOT_RUNNING : PERL_IMPOSSIBLE;
    const u8 *copy = copy_in(&walk->bodies, body);
    u32 flags = MEMBER(u32, copy, PERL_CV_FLAGS);
    at->root = MEMBER(u64, copy, PERL_CV_ROOT);
    at->start = MEMBER(u64, copy, PERL_CV_START);
    at->name = MEMBER(u64, copy, PERL_CV_NAME);
    at->stash = MEMBER(u64, copy, PERL_CV_STASH);
    at->anonymous = flags & PERL_CV_ANONYMOUS;
    if (at->name && !(flags & PERL_CV_NAMED)) {
        if ((u8)look_at_perl_value(walk, at->name, PERL_GV_STASH + 8, &body) != PERL_TYPE_GV)
            return PERL_IMPOSSIBLE;
        copy = copy_in(&walk->bodies, body);
        at->name = MEMBER(u64, copy, PERL_GV_NAME);
        at->stash = MEMBER(u64, copy, PERL_GV_STASH);
    }
    return flags & PERL_CV_LEXICAL ? PERL_LEXICAL_SUB : PERL_SUB;
}

/* The key that holds a stash's name, or 0. */
VERIFIED_ONCE u64 find_perl_package(struct walk *walk, const struct perl *perl, u64 stash)
{
    if (!walk || !perl || !stash)
        return 0;
    u64 body = 0;
    u32 flags = look_at_perl_value(walk, stash, PERL_HV_LAST_BUCKET + 8, &body);
    if ((u8)flags != PERL_TYPE_HV || !(flags & PERL_HV_HAS_AUX))
        return 0;
    u64 aux = body + perl->stash_aux;
    if (!perl->stash_aux)
        aux = MEMBER(u64, copy_in(&walk->codes, stash), PERL_SV_BUCKETS) +
              (MEMBER(u64, copy_in(&walk->bodies, body), PERL_HV_LAST_BUCKET) + 1) * 8;
    if (!look_at(&walk->bodies, aux, PERL_AUX_NAME_COUNT + 4, REACH_AROUND))
        return 0;
    const u8 *copy = copy_in(&walk->bodies, aux);
    u64 names = MEMBER(u64, copy, 0);
    return MEMBER(u32, copy, PERL_AUX_NAME_COUNT) ? word_at(names) : names;
}

INLINE u64 perl_key_length(struct walk *walk, u64 key)
{
    if (!key || !look_at(&walk->strings, key, PERL_KEY_TEXT, REACH_AROUND))
        return 0;
    return MEMBER(u32, copy_in(&walk->strings, key), PERL_KEY_LENGTH);
}

INLINE u64 hash_perl_key(struct walk *walk, u64 key)
{
    u64 length = perl_key_length(walk, key);
    return length ? hash_name(walk, key + PERL_KEY_TEXT, length) : 0;
}

/* With its flags, which say how the text is encoded. */
INLINE bool send_perl_key(struct walk *walk, enum code_part_kind kind, u64 key)
{
    u64 length = perl_key_length(walk, key);
    struct span text = {key + PERL_KEY_TEXT, length ? length + 2 : 0};
    return send_part(walk, kind, &text);
}

/* Perl needs no line table, so the package is sent in its place. */
VERIFIED_ONCE int send_perl_code(struct walk *walk)
{
    if (!walk)
        return 0;
    struct perl_cursor *at = PERL_CURSOR(walk);
    struct span file = {at->file, at->file_size};
    if (send_part(walk, PART_FILE, &file) && send_perl_key(walk, PART_LINES, at->package) &&
        send_perl_key(walk, PART_NAME, at->name))
        remember_code(walk);
    return 0;
}

#define EACH_BYTE 0x0101010101010101ull

/* Takes one more word of a C string. */
CALLBACK long hash_perl_file(u32 index, struct walk **walk)
{
    struct perl_cursor *at = PERL_CURSOR(*walk);
    u64 address = at->file + at->file_size;
    if (!look_at(&(*walk)->strings, address, sizeof(u64), REACH_AROUND))
        return 1;
    u64 word = window_word(&(*walk)->strings, address);
    /* The lowest of these bits marks the first byte that is zero. */
    u64 zeros = (word - EACH_BYTE) & ~word & EACH_BYTE << 7;
    u64 text = ((zeros & -zeros) >> 7) - 1;
    at->file_hash = mix(at->file_hash, word & text);
    at->file_size += (text & EACH_BYTE) * EACH_BYTE >> 56;
    return is_over(zeros != 0);
}

/* Notes the file of the cursor's statement, and returns its line. */
VERIFIED_ONCE u32 read_perl_statement(struct walk *walk, const struct perl *perl)
{
    if (!walk || !perl)
        return 0;
    struct perl_cursor *at = PERL_CURSOR(walk);
    u64 file = 0;
    u32 line = 0;
    if (look_at(&walk->values, at->cop, PERL_COP_FILE + 8, REACH_AROUND)) {
        file = MEMBER(u64, copy_in(&walk->values, at->cop), PERL_COP_FILE);
        line = MEMBER(u32, copy_in(&walk->values, at->cop), PERL_COP_LINE);
    }
    if (file != at->known_file) {
        struct walk *context = walk;
        at->known_file = at->file = file;
        at->file_size = at->file_hash = 0;
        if (!perl->thr_key)
            at->file =
                word_at(word_at(file) + PERL_GV_NAME) + PERL_KEY_TEXT + PERL_FILE_PREFIX_BYTES;
        bpf_loop(CHUNK_WORDS, hash_perl_file, &context, 0);
    }
    return line;
}

/* The line of an anonymous sub's first statement, which tells it from the others in its file. It is
 * 0 if the sub starts with another kind of op. */
INLINE u32 first_perl_line(struct walk *walk)
{
    struct perl_cursor *at = PERL_CURSOR(walk);
    _Static_assert(PERL_COP_LINE == PERL_OP_TYPE + 4, "one word holds both");
    u64 first = word_at(at->start + PERL_OP_TYPE);
    return (first ^ word_at(at->cop + PERL_OP_TYPE)) & PERL_OP_TYPE_MASK ? 0 : first >> 32;
}

/* Code is known by the text of its names alone. So the closures of one sub are one function, and an
 * address that is used again means nothing. Returns whether it is new. */
VERIFIED_ONCE int identify_perl_code(struct walk *walk, const struct perl *perl, u32 code)
{
    if (!walk)
        return false;
    struct perl_cursor *at = PERL_CURSOR(walk);
    if (at->stash != at->known_stash) {
        at->known_stash = at->stash;
        at->package = find_perl_package(walk, perl, at->stash);
        at->package_hash = hash_perl_key(walk, at->package);
    }
    if (at->anonymous)
        code += first_perl_line(walk) * PERL_CODE_KINDS;
    u64 fingerprint = mix(mix(mix(1, code), at->file_hash), at->package_hash);
    walk->interpreted.code = mix(fingerprint, hash_perl_key(walk, at->name));
    return is_new_code(walk, walk->interpreted.code, 1, code);
}

/* The ops of a sub, an eval or the program lie in one chain of slabs. Returns the first slab of an
 * op's chain, or 0 if it has none, like the statement that stands for code being compiled. */
VERIFIED_ONCE u64 perl_slab_of(const struct perl *perl, u64 op)
{
    u16 slot[(PERL_SLOT_OP + PERL_OP_TYPE) / 2 + 1];
    if (!perl || read_memory(slot, sizeof(slot), op - PERL_SLOT_OP) ||
        !(slot[(PERL_SLOT_OP + PERL_OP_TYPE) / 2] & PERL_OP_SLABBED))
        return 0;
    u64 slots = op - PERL_SLOT_OP - slot[PERL_SLOT_OFFSET / 2] * 8;
    return word_at(slots - perl->slab_slots + PERL_SLAB_HEAD);
}

/* Perl changes its contexts and its current statement at different moments: in a call, in a return,
 * and all through the unwinding for `die`. So the innermost frame counts only if that statement is
 * its own, or else the one that the context above it has saved. If not, the caller has the time. */
VERIFIED_ONCE int is_running_perl_code(struct walk *walk, const struct perl *perl, u32 code,
                                       u64 address)
{
    if (!walk || !perl)
        return false;
    struct perl_cursor *at = PERL_CURSOR(walk);
    const u8 *context = copy_in(&walk->window, address);
    u64 own_op = at->root;
    if (code == PERL_MAIN) {
        own_op = perl_variable(walk, perl->main_root);
    } else if (code > PERL_MAIN) {
        if (at->cop == MEMBER(u64, context, PERL_CONTEXT_COP) || !at->cop)
            return false;
        if (code == PERL_REGEX || !perl_slab_of(perl, at->cop))
            return true;
        own_op = perl_variable(walk, perl->eval_root);
    } else if (*context & PERL_CX_MULTICALL) {
        /* The context stays between the calls that C code makes of it. After the last one, the
         * caller's op is restored before the context goes. */
        u64 op = perl_variable(walk, perl->op), of_op = perl_slab_of(perl, op);
        if (!op || op == at->start || (of_op && of_op != perl_slab_of(perl, own_op)))
            return false;
    }
    u64 slab = perl_slab_of(perl, own_op);
    if (slab && slab == perl_slab_of(perl, at->cop))
        return true;
    at->cop = at->saved_cop;
    return slab && slab == perl_slab_of(perl, at->cop);
}

INLINE enum perl_code classify_perl_eval(const u8 *context)
{
    if (*context & PERL_CX_EVAL_BLOCK)
        return PERL_NO_FRAME;
    /* An eval from C has no call of the loop to stand at until it is compiled and has a depth. */
    if (!MEMBER(u64, context, PERL_CONTEXT_RETURN) &&
        !(u32)word_at(word_at(MEMBER(u64, context, PERL_CONTEXT_EVAL_CV)) + PERL_CV_DEPTH))
        return PERL_NOT_RUNNING;
    return *context & PERL_CX_EVAL_STRING ? PERL_EVAL : PERL_REQUIRE;
}

/* The `enum perl_code` of the context at the cursor, which the `window` then holds. */
VERIFIED_ONCE int read_perl_context(struct walk *walk, u64 address)
{
    if (!walk || !look_at(&walk->window, address, PERL_CONTEXT_BYTES, REACH_BACK))
        return PERL_IMPOSSIBLE;
    struct perl_cursor *at = PERL_CURSOR(walk);
    const u8 *context = copy_in(&walk->window, address);
    u8 type = *context & PERL_CX_TYPE_MASK;
    at->name = at->stash = at->anonymous = 0;
    if (type == PERL_CX_BLOCK && !at->index && at->stack_type == PERL_MAIN_STACK)
        return PERL_MAIN;
    /* These blocks are part of the sub around them. They need a frame only for what they call, as
     * each has a call of the loop to itself. */
    if (type == PERL_CX_SORT && !at->index && at->stack_type == PERL_SORT_STACK && !at->innermost)
        return PERL_SORT;
    if (type == PERL_CX_DEFER && !at->innermost)
        return PERL_DEFER;
    /* Above the stack's top call, a call is half pushed or half popped. */
    if (type < PERL_CX_SUB || type > PERL_CX_EVAL || (at->innermost && at->index > at->top_call))
        return PERL_NO_FRAME;
    if (type == PERL_CX_EVAL)
        return classify_perl_eval(context);
    if (type == PERL_CX_SUB && *context & PERL_CX_IN_REGEX)
        return PERL_REGEX;
    return read_perl_sub(walk, MEMBER(u64, context, PERL_CONTEXT_CV));
}

INLINE int perl_step(struct walk *walk, const struct perl *perl)
{
    struct perl_cursor *at = PERL_CURSOR(walk);
    if (at->index < 0)
        return enter_perl_stack(walk);
    u64 address = at->contexts + (u64)at->index * PERL_CONTEXT_BYTES;
    enum perl_code code = read_perl_context(walk, address);
    if (code == PERL_IMPOSSIBLE)
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    if (code < PERL_NO_FRAME &&
        (!at->innermost || is_running_perl_code(walk, perl, code, address))) {
        u32 line = read_perl_statement(walk, perl);
        if (identify_perl_code(walk, perl, code))
            send_perl_code(walk);
        if (push_interpreted(walk, line))
            return WALK_OVER;
        /* What C code calls has no op to return to. */
        if (code == PERL_MAIN || code >= PERL_SORT ||
            !MEMBER(u64, copy_in(&walk->window, address), PERL_CONTEXT_RETURN))
            end_run(walk);
    }
    at->index--;
    at->saved_cop = MEMBER(u64, copy_in(&walk->window, address), PERL_CONTEXT_COP);
    if (code != PERL_NO_FRAME) {
        at->cop = at->saved_cop;
        at->innermost = false;
    }
    return WALK_ON;
}

CALLBACK long next_perl_context(u32 index, struct perl_walk *of)
{
    return is_over(perl_step(of->walk, of->perl));
}

INLINE void read_perl_frames(struct walk *walk, const void *settings)
{
    struct perl_walk of = {walk, settings};
    struct perl_calls *calls = PERL_CALLS(walk);
    struct perl_cursor *at = PERL_CURSOR(walk);
    *at = (struct perl_cursor){.index = -1, .innermost = true};
    calls->loop = (struct range){of.perl->loop_start, of.perl->loop_size};
    calls->docatch = (struct range){of.perl->docatch_start, of.perl->docatch_size};
    calls->found_loop &= walk->repeated;
    calls->found_interpreter = find_perl_interpreter(walk, of.perl);
    if (!calls->found_interpreter) {
        if (calls->found_loop)
            end_interpreted(walk, UNWIND_RUNTIME_ERROR);
        return;
    }
    at->next_stack = perl_variable(walk, of.perl->curstackinfo);
    at->cop = perl_variable(walk, of.perl->curcop);
    if (bpf_loop(PERL_MAX_STEPS, next_perl_context, &of, 0) == PERL_MAX_STEPS)
        end_interpreted(walk, UNWIND_TOO_DEEP);
}

/* At the first eval in a sub that C has called, S_docatch calls the loop again for the rest of that
 * sub. No context stands for that call. */
INLINE void mark_perl_call(struct walk *walk)
{
    struct perl_calls *calls = PERL_CALLS(walk);
    if (in_range(calls->loop, *latest_frame(walk)) &&
        !in_range(calls->docatch, walk->pc - walk->states[PERL_WALKER].binary.bias)) {
        calls->found_loop = true;
        mark_loop_call(walk, PERL_WALKER);
    }
}

INLINE bool missed_perl_interpreter(struct walk *walk)
{
    return PERL_CALLS(walk)->found_loop && !PERL_CALLS(walk)->found_interpreter;
}

DEFINE_WALKER(perl, PERL_WALKER, .begin = read_perl_frames, .after_step = mark_perl_call,
              .wants_repeat = missed_perl_interpreter);
