/* The thread that is being walked. The unwinder and the walkers reach it through these alone.
 *
 * A program that walks includes exactly one implementation:
 *
 *   running_thread.h   the thread that the program runs on
 *   copied_thread.h    another thread, through copies of its registers and pages
 *   deferred_thread.h  a thread whose walk was put off, through a copy of its stack alone */
#pragma once

#include "include/output.h"

#define WINDOW_WORDS 256
#define WINDOW_BYTES (WINDOW_WORDS * 8)

struct walk;

enum thread_source {
    RUNNING_THREAD,
    COPIED_THREAD,
    DEFERRED_THREAD
};

/* A constant, so the compiler drops the code for the other sources. */
INLINE enum thread_source thread_source(void);

/* Returns 0, or else fills `to` with zeros. `size` is at most WINDOW_BYTES. */
INLINE long read_memory(void *to, u32 size, u64 address);

/* The registers that the thread had in user mode. Test the result for NULL. */
INLINE const struct cpu_registers *thread_registers(void);
INLINE u64 thread_pointer(void);
/* The kernel's address of its process's `struct mm_struct`, or 0. */
INLINE u64 thread_mm(void);
/* Sets `stack_top` to 0 unless it is the first thread of its process, moves the start of the walk
 * out of the kernel's uprobe code, and sets `trampoline`. False if the thread has no user stack. */
INLINE bool enter_thread(struct walk *walk, const struct cpu_registers *registers);

/* Puts a stack or a part of some code in the `stacks` ring. False if it was not sent. */
INLINE bool send_record(void *record, u64 size);
/* Sends a walk that has to wait for a table. False if it was not sent. */
INLINE bool defer_walk(struct walk *walk);

/* 0 if it cannot be read. */
INLINE u64 word_at(u64 address)
{
    u64 word;
    read_memory(&word, sizeof(word), address);
    return word;
}

INLINE bool read_word(u64 address, u64 *word)
{
    return read_memory(word, sizeof(*word), address) == 0;
}

/* In a replay, neither the target's code nor its heap can be read. */
INLINE bool is_replay(void)
{
    return thread_source() == DEFERRED_THREAD;
}

/* What the implementations that start from a task share. */

INLINE u64 main_stack_top_of(struct task_struct *task)
{
    return task->pid == task->tgid ? task->mm->start_stack : 0;
}

/* A task has no user stack late in exit, in the middle of exec (the new program has no code yet),
 * and if it is one of the kernel's io_uring threads. Nor has a new thread, or a child of
 * posix_spawn, put anything on its own stack yet. */
INLINE bool task_has_user_stack(struct task_struct *task, const struct cpu_registers *registers)
{
    return task->mm->start_code && PROGRAM_COUNTER(registers) &&
           !(returns_as_clone(registers) && (task->pid != task->tgid || task->vfork_done));
}
