/* Times every wait of a watched thread, and takes its stack as it leaves the CPU.
 *
 * These programs run under the run queue's lock, with interrupts off. So they allocate nothing from
 * the kernel's allocator, and a ring wakes its reader only later, through irq_work. */
#include "probes/waiters.h"
#include "unwind/running_thread.h"
#include "unwind/unwinder.h"

#define MAX_TRACING_FRAMES 8
/* Debt, in nanoseconds, that a CPU may run up before it leaves stacks out. */
#define FREE_DEBT 2000000
#define MOST_DEBT 50000000
/* A deferred walk is finished in Python. */
#define DEFERRAL_COST 200000
#define MOST_WAITS_PER_SAMPLE 8192
#define MOST_PERIODS_PER_SAMPLE 32
/* Waits for locks have a profile of their own, and are a small part of all waiting. */
#define LOCK_WAIT_PREFERENCE 16
#define LONGEST_USUAL 0xffff
#define SIGKILL 9
#define PF_SIGNALED 0x400
#define DYING_TIME 5000000

struct task_struct___signals {
    struct {
        struct {
            unsigned long sig[1];
        } RELOCATED signal;
    } RELOCATED pending;
} RELOCATED;

struct switching_cpu {
    u64 debt;
    u64 paid_at;
    u64 switches; /* of watched threads */
    u64 tracing_frames;
    u64 counted_at; /* the sweep after which `tracing_frames` was found, plus 1 */
};
MAP(switching_cpus, MAP_PERCPU_ARRAY, u32, struct switching_cpu, 1, 0);

/* Zero if the kernel hides its addresses. */
extern const void __sched_text_start __attribute__((weak, section(".ksyms")));
extern const void __sched_text_end __attribute__((weak, section(".ksyms")));

INLINE bool is_in_scheduler(u64 address)
{
    return address - (u64)&__sched_text_start < (u64)&__sched_text_end - (u64)&__sched_text_start;
}

/* Leaves out the frames between the scheduler and this program. There is one more of those while
 * somebody else is attached to the tracepoint. */
INLINE long stack_from_scheduler(void *context, u64 *frames)
{
    struct switching_cpu *cpu = array_entry(&switching_cpus, 0);
    if (!cpu)
        return 0;
    if (cpu->counted_at == wait_control.sweeps + 1) {
        long taken = bpf_get_stack(context, frames, MAX_KERNEL_BYTES, cpu->tracing_frames);
        if (!cpu->tracing_frames || is_in_scheduler(frames[0]))
            return taken;
    }
    cpu->counted_at = wait_control.sweeps + 1;
    bpf_get_stack(context, frames, MAX_TRACING_FRAMES * sizeof(u64), 0);
    cpu->tracing_frames = 0;
    for (int i = MAX_TRACING_FRAMES - 1; i >= 0; i--)
        if (is_in_scheduler(frames[i]))
            cpu->tracing_frames = i;
    return bpf_get_stack(context, frames, MAX_KERNEL_BYTES, cpu->tracing_frames);
}

/* Nothing interrupts a switch. */
MAP(switch_walk, MAP_PERCPU_ARRAY, u32, struct walk, 1, 0);

INLINE u16 *usual_length(struct waiter *waiter)
{
    u64 site = waiter->site;
    OPAQUE(site);
    return &waiter->usual[site % WAIT_SITES];
}

VERIFIED_ONCE int end_wait(struct waiter *waiter, u64 now, int killed)
{
    u64 start = waiter ? take(&waiter->since) : 0;
    if (!start || now < start)
        return 0;
    if (waiter->runnable_at && now > waiter->runnable_at + waiter->longest_queued)
        waiter->longest_queued = now - waiter->runnable_at;
    /* It rises at once and falls slowly, so a place with rare long waits is watched closely. */
    u16 *usual = usual_length(waiter);
    u64 length = (now - waiter->began) / 1024 + 1, faded = *usual * 15 / 16;
    *usual = length > LONGEST_USUAL ? LONGEST_USUAL : length > faded ? length : faded;

    struct wait wait = part_of_wait(waiter, killed ? WAIT_KILLED : WAIT_ENDED, start, now);
    bool apart = now - waiter->began > waiter->too_long;
    if (!apart)
        wait.one_in = waiter->one_in;
    if (waiter->stack || apart)
        return send_wait(&wait);
    __sync_fetch_and_add(&waiter->unsampled.blocked, wait.parts.blocked);
    if (wait.parts.queued)
        __sync_fetch_and_add(&waiter->unsampled.queued, wait.parts.queued);
    if (wait.parts.locked)
        __sync_fetch_and_add(&waiter->unsampled.locked, wait.parts.locked);
    return 0;
}

/* The waiting time that one stack is to stand for. It grows until walks keep to their share. */
INLINE u64 sampling_period(struct switching_cpu *cpu, u64 now)
{
    u64 paid = (now - cpu->paid_at) / 256 * wait_control.share / 256;
    if (paid) {
        cpu->debt = cpu->debt > paid ? cpu->debt - paid : 0;
        cpu->paid_at = now;
    }
    u64 excess = cpu->debt > FREE_DEBT ? cpu->debt - FREE_DEBT : 0;
    return excess * excess >> 16;
}

/* Whether to take the stack. The length of this wait is not known yet, so the chance follows that
 * of earlier ones at the same site. Weighing by the inverse of any chance is unbiased. */
VERIFIED_ONCE int choose_sample(struct waiter *waiter, u64 now)
{
    struct switching_cpu *cpu = array_entry(&switching_cpus, 0);
    if (!waiter || !cpu)
        return false;
    cpu->switches++;
    waiter->one_in = 1;
    waiter->too_long = -1;
    if (waiter->watch != WATCH_ALL && !waiter->for_lock)
        return false;
    u64 period = sampling_period(cpu, now), usual = *usual_length(waiter);
    if (waiter->for_lock)
        period /= LOCK_WAIT_PREFERENCE;
    u64 one_in = period / 1024 / (usual ? usual : LONGEST_USUAL);
    if (one_in <= 1)
        return true;
    waiter->one_in = one_in = one_in < MOST_WAITS_PER_SAMPLE ? one_in : MOST_WAITS_PER_SAMPLE;
    waiter->too_long = MOST_PERIODS_PER_SAMPLE * period / one_in;
    return bpf_get_prandom_u32() % one_in == 0;
}

VERIFIED_ONCE int describe_wait(struct waiter *waiter, const struct target *target, int preempted)
{
    struct task_struct *task = bpf_get_current_task_btf();
    const struct cpu_registers *registers = bpf_task_pt_regs(task);
    if (!waiter)
        return 0;
    bool blocks = !preempted && task->__state;
    waiter->runnable_at = blocks ? 0 : waiter->began;
    u64 self = waits_for_lock(registers) ? word_at(joined_thread(registers)) : 0;
    u64 futex = awaited_futex(registers);
    note_purpose(waiter, registers, self,
                 futex && is_global_lock(array_entry(&switch_walk, 0), target, futex, true));
    waiter->site =
        blocks ? mix(mix(1, PROGRAM_COUNTER(registers)), STACK_POINTER(registers)) >> 56 : 0;
    waiter->switches = switch_count(task);
    waiter->stack = waiter->walks_put_off = 0;
    if (!blocks)
        __sync_fetch_and_add(&waiter->preemptions, 1);
    return 0;
}

VERIFIED_ONCE int pay_for_walk(struct walk *walk)
{
    struct switching_cpu *cpu = array_entry(&switching_cpus, 0);
    if (!walk || !cpu || cpu->debt > MOST_DEBT)
        return 0;
    if (awaits_table(&walk->stack))
        cpu->debt += DEFERRAL_COST;
    else if (!wait_control.any_number)
        cpu->debt += bpf_ktime_get_ns() - walk->stack.time;
    return 0;
}

/* Returns the time, if it was read. */
INLINE u64 begin_wait(u64 *context)
{
    struct task_struct *task = bpf_get_current_task_btf();
    u32 pid = system_wide && in_pid_namespace ? process_id(task) : task->tgid;
    u32 watch = system_wide ? watch_of(pid) : watch_of_all;
    if (!watch)
        return 0;
    struct target target;
    if (!find_target(&target)) {
        /* It has left the cgroup, which the sweep cannot tell. */
        if (in_cgroup)
            bpf_map_delete_elem(&watched, &pid);
        return 0;
    }
    struct waiter *waiter = find_waiter(task);
    if (!waiter) {
        if (!(waiter = add_waiter(task)))
            return target.time;
        note_counters(waiter, task, target.time);
    }
    /* If the switch back to this thread was not seen, its last wait ended at its wake-up. */
    if (waiter->since && waiter->switches + 1 == switch_count(task))
        end_wait(waiter, waiter->runnable_at, false);
    waiter->since = 0;
    waiter->pid = target.pid;
    waiter->tid = target.tid;
    waiter->watch = watch;
    waiter->began = target.time;
    describe_wait(waiter, &target, (bool)context[0]);
    struct walk *walk = choose_sample(waiter, target.time) ? array_entry(&switch_walk, 0) : NULL;
    if (walk) {
        waiter->stack =
            capture_stack(walk, &target, stack_from_scheduler(context, walk->stack.frames));
        note_stack_quality(waiter, &target, awaits_table(&walk->stack));
        add_cost(PROFILE_OFFCPU, bpf_ktime_get_ns() - target.time);
        pay_for_walk(walk);
    }
    __sync_lock_test_and_set(&waiter->since, target.time);
    return walk ? 0 : target.time;
}

/* (preempted, previous, next) */
SEC("tp_btf/sched_switch")
int switch_threads(u64 *context)
{
    u64 now = begin_wait(context);
    struct task_struct *next = (struct task_struct *)context[2];
    struct waiter *waiter = next->pid ? find_waiter(next) : NULL;
    if (!waiter)
        return 0;
    /* It has run since, while these programs were being attached. */
    if (waiter->switches != switch_count(next))
        waiter->since = 0;
    /* Every thread of a process that is ending gets this signal. */
    bool killed =
        ((struct task_struct___signals *)next)->pending.signal.sig[0] >> (SIGKILL - 1) & 1;
    end_wait(waiter, now ? now : bpf_ktime_get_ns(), killed);
    return 0;
}

SEC("tp_btf/sched_wakeup")
int wake_thread(u64 *context)
{
    struct waiter *waiter = find_waiter((struct task_struct *)context[0]);
    if (waiter && waiter->since && !waiter->runnable_at) {
        waiter->runnable_at = bpf_ktime_get_ns();
        __sync_fetch_and_add(&waiter->wakeups, 1);
    }
    return 0;
}

/* This one stays attached during a pause. */
SEC("tp_btf/sched_process_exit")
int settle_waits(u64 *context)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct waiter *waiter = find_waiter(task);
    if (!waiter)
        return 0;
    u64 now = bpf_ktime_get_ns();
    if (!wait_control.paused && waiter->switches == switch_count(task)) /* as in `begin_wait` */
        end_wait(waiter, waiter->runnable_at, task->flags & PF_SIGNALED);
    send_unsampled(waiter, now);
    bool woke_to_die = task->flags & PF_SIGNALED && waiter->since &&
                       task->nvcsw == waiter->voluntary &&
                       task->se.sum_exec_runtime < waiter->run_time + DYING_TIME;
    if (wait_control.paused && woke_to_die)
        end_wait(waiter, now, true);
    else if (wait_control.paused)
        send_unseen(waiter, task, now);
    forget_waiter(task);
    return 0;
}
