/* Visits every watched thread, about once a second. It reports the waits that have not ended, so
 * that an idle or deadlocked thread is seen, and takes the stacks that they lack. */
#include "probes/waiters.h"
#include "unwind/sleeper.h"

/* A shorter wait will probably be over before its stack has been taken. */
#define LONG_WAIT 10000000
#define MOST_WALKS_PUT_OFF 5

VERIFIED_ONCE int set_sleeper_target(struct waiter *waiter, u64 now)
{
    u32 pid = waiter ? waiter->pid : 0;
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process)
        return false;
    sleeper.target = (struct target){
        .time = now, .born = process->born, .pid = pid, .layout = current_layout(process)};
    return true;
}

/* For a thread whose last switch was not seen. */
INLINE void find_asleep(struct waiter *waiter, struct task_struct *task, u64 now)
{
    if (!task->__state || task->on_cpu)
        return;
    u64 switches = switch_count(task);
    begin_sleeper(task);
    u64 self = 0;
    if (waits_for_lock(&copied_thread.registers))
        bpf_copy_from_user_task(&self, sizeof(self), joined_thread(&copied_thread.registers), task,
                                0);
    bool for_global_lock = set_sleeper_target(waiter, now) && sleeper_awaits_global_lock(task);
    /* Reading its memory may have slept. If the thread has run since, that wait is over. And if it
     * has only just fallen asleep, the scheduler has noted this wait, with its stack. */
    if (switch_count(task) != switches || task->on_cpu ||
        (waiter->since && waiter->switches == switches))
        return;
    waiter->since = 0;
    waiter->switches = switches;
    note_purpose(waiter, &copied_thread.registers, self, for_global_lock);
    waiter->began = now;
    waiter->runnable_at = waiter->stack = waiter->too_long = waiter->walks_put_off = 0;
    __sync_val_compare_and_swap(&waiter->since, 0, now);
}

INLINE bool is_in_same_wait(const struct waiter *waiter, struct task_struct *task)
{
    return waiter->since && waiter->switches == switch_count(task) && !task->on_cpu;
}

VERIFIED_ONCE int send_ongoing(struct waiter *waiter, u64 now)
{
    u64 since = waiter ? waiter->since : 0;
    if (!since || since >= now)
        return 0;
    struct wait wait = part_of_wait(waiter, WAIT_ONGOING, since, now);
    waiter->too_long = 0;
    if (__sync_val_compare_and_swap(&waiter->since, since, now) == since)
        send_wait(&wait);
    return 0;
}

SEC("iter.s/task")
int sweep_threads(struct bpf_iter__task *context)
{
    struct task_struct *task = context->task;
    if (!task)
        return 0;
    u32 pid = process_id(task), watch = watch_of(pid);
    struct waiter *waiter = find_waiter(task);
    if (!watch) {
        if (waiter)
            forget_waiter(task);
        return 0;
    }
    bool known = waiter != NULL;
    if (!known && !(waiter = add_waiter(task)))
        return 0;
    u64 now = bpf_ktime_get_ns();
    waiter->pid = pid;
    waiter->tid = thread_id(task);
    waiter->watch = watch;
    send_unsampled(waiter, now);
    if (!wait_control.paused) {
        waiter->recent /= 2;
        waiter->recent_locked /= 2;
    } else if (known && !(is_in_same_wait(waiter, task) && task->__state)) {
        send_unseen(waiter, task, now);
        waiter->since = 0;
    }
    note_counters(waiter, task, now);
    if (!waiter->since || waiter->switches != switch_count(task))
        find_asleep(waiter, task, now);
    if (!is_in_same_wait(waiter, task) || (watch != WATCH_ALL && !waiter->for_lock))
        return 0;
    bool is_long = waiter->began + LONG_WAIT < now || !known;
    if (!is_long && !wait_control.thorough)
        return 0;

    if (is_long && set_sleeper_target(waiter, now) &&
        (!waiter->stack || waiter->provisional ||
         (sleeper.target.layout & 1 && !waiter->interpreted))) {
        u64 switches = waiter->switches;
        u64 stack = wait_control.walk_time > 0 ? capture_sleeper(task) : 0;
        wait_control.walk_time -= bpf_ktime_get_ns() - now;
        /* Copying a page may have slept, and the thread may have run or exited meanwhile. */
        waiter = find_waiter(task);
        if (!waiter || waiter->switches != switches || !is_in_same_wait(waiter, task))
            return 0;
        bool incomplete = !stack || awaits_table(&sleeper.walk.stack);
        bool can_wait = !wait_control.thorough && waiter->walks_put_off < MOST_WALKS_PUT_OFF;
        if (incomplete && !waiter->stack && can_wait) {
            waiter->walks_put_off++;
            return 0;
        }
        if (!incomplete || !waiter->stack) {
            waiter->stack = stack;
            note_stack_quality(waiter, &sleeper.target, incomplete);
        }
    }
    send_ongoing(waiter, now);
    return 0;
}
