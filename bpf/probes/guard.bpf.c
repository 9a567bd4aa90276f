/* Detects two things that make breakpoints harmful: a debugger that attaches to a target, and a
 * SIGSTOP to the profiler, which could then not remove them. */
#include "include/alerts.h"
#include "include/targets.h"

#define SIGTRAP 5
#define SIGCONT 18
#define SIGSTOP 19

HELPER(109, long, bpf_send_signal, u32 signal);

SETTING u32 own_pid = 0;

struct stop_control {
    u64 put_off;   /* the next SIGSTOP is to be answered with a SIGCONT */
    u64 pending;   /* one has been */
    u64 continues; /* each SIGCONT since then, that one included */
};
MAP(stop_control, MAP_ARRAY, u32, struct stop_control, 1, MMAPABLE);

/* (signal, info, task). PTRACE_ATTACH sends SIGSTOP, and an exec under ptrace SIGTRAP. */
SEC("raw_tp/signal_generate")
int on_signal_sent(struct raw_arguments *arguments)
{
    u32 signal = arguments->values[0];
    if (signal != SIGSTOP && signal != SIGTRAP && signal != SIGCONT)
        return 0;
    struct task_struct *task = (struct task_struct *)arguments->values[2];
    struct stop_control *control = array_entry(&stop_control, 0);
    u32 pid = process_id(task);
    if (signal == SIGCONT && pid == own_pid && control)
        __sync_fetch_and_add(&control->continues, 1);
    else if (KERNEL_READ(task->ptrace) && bpf_map_lookup_elem(&processes, &pid))
        alert(pid, ALERT_TRACED);
    return 0;
}

/* (signal) */
SEC("raw_tp/signal_deliver")
int on_signal_delivered(struct raw_arguments *arguments)
{
    if ((u32)arguments->values[0] != SIGSTOP)
        return 0;
    struct task_struct *task = bpf_get_current_task_btf();
    struct stop_control *control = array_entry(&stop_control, 0);
    if (!control || !control->put_off || process_id(task) != own_pid || KERNEL_READ(task->ptrace))
        return 0;
    control->continues = 0;
    control->pending = !bpf_send_signal(SIGCONT);
    return 0;
}

EXPORT(enum, alert_kind);
EXPORT(struct, alert);
