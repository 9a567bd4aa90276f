/* Stacks of shapes that unwinders get wrong. Usage: shapes SECONDS SHAPE */
#define _GNU_SOURCE
#include "spin.h"

#include <alloca.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static double seconds;
static volatile int sink;

static KEPT void handler(int number)
{
    spin(seconds);
    _exit(0);
}

/* Its first instruction faults, so a lookup at pc - 1 would find the function before it. */
__asm__(".text\n.type before_fault, @function\nbefore_fault: .cfi_startproc\n"
        ".cfi_def_cfa_offset 4096\nnop\n.cfi_endproc\n.size before_fault, . - before_fault\n"
        ".type faults_at_once, @function\nfaults_at_once: .cfi_startproc\n"
        "ud2\n.cfi_endproc\n.size faults_at_once, . - faults_at_once\n");
void faults_at_once(void);

static KEPT void take_signal(int flags)
{
    static char other_stack[1 << 16];
    sigaltstack(&(stack_t){.ss_sp = other_stack, .ss_size = sizeof(other_stack)}, NULL);
    sigaction(SIGILL, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL);
    faults_at_once();
    NO_TAIL_CALL;
}

KEPT __attribute__((noreturn)) void never_returns(void)
{
    spin(seconds);
    _exit(0);
}

/* The return address of its call is the first address of the next function. */
__asm__(".text\n.type ends_in_call, @function\nends_in_call: .cfi_startproc\n"
        "push %rax\n.cfi_adjust_cfa_offset 8\ncall never_returns\n"
        ".cfi_endproc\n.size ends_in_call, . - ends_in_call\n"
        ".type neighbour, @function\nneighbour: .cfi_startproc\n"
        "ret\n.cfi_endproc\n.size neighbour, . - neighbour\n");
void ends_in_call(void);

static KEPT void read_clock(void)
{
    struct timespec now;
    for (double end = thread_seconds() + seconds; thread_seconds() < end;)
        for (int i = 0; i < 10000; i++)
            clock_gettime(CLOCK_MONOTONIC, &now);
}

static KEPT void recurse(int depth)
{
    depth ? recurse(depth - 1) : spin(seconds);
    NO_TAIL_CALL;
}

static KEPT void below_hole(char *hole)
{
    volatile char padding[3 * 4096];
    padding[0] = 0;
    /* The page holds the caller's return address, so there is no way back. */
    madvise((void *)((uintptr_t)hole & -4096), 4096, MADV_DONTNEED);
    spin(seconds + padding[0]);
    _exit(0);
}

static KEPT void above_hole(void)
{
    volatile char padding[2 * 4096];
    padding[0] = 0;
    below_hole((char *)__builtin_dwarf_cfa() - 8);
    sink = padding[0];
}

/* The compiler bases these frames' CFAs on rbp and on a pointer that it saves. */
static KEPT void realigned(int size)
{
    volatile char aligned[64] __attribute__((aligned(256)));
    volatile char *variable = alloca(size);
    aligned[0] = variable[0] = 0;
    spin(seconds + aligned[0]);
    sink = variable[0];
}

ALWAYS_INLINE void inlined(int size)
{
    realigned(size);
    sink++;
}

static KEPT int compare(const void *a, const void *b)
{
    if (!sink)
        inlined(*(const int *)a);
    return 0;
}

static KEPT void sort(void)
{
    int numbers[] = {100, 200};
    qsort(numbers, 2, sizeof(int), compare);
    NO_TAIL_CALL;
}

static KEPT void *in_thread(void *unused)
{
    sort();
    return NULL;
}

int main(int argc, char **argv)
{
    seconds = seconds_from(argc, argv);
    const char *shape = argv[2];
    pthread_t thread;
    if (!strcmp(shape, "signal"))
        take_signal(0);
    else if (!strcmp(shape, "altstack"))
        take_signal(SA_ONSTACK);
    else if (!strcmp(shape, "noreturn"))
        ends_in_call();
    else if (!strcmp(shape, "vdso"))
        read_clock();
    else if (!strcmp(shape, "hole"))
        above_hole();
    else if (!strcmp(shape, "callback"))
        sort();
    else if (!strcmp(shape, "thread"))
        pthread_create(&thread, NULL, in_thread, NULL), pthread_join(thread, NULL);
    else
        recurse(atoi(shape));
    return 0;
}
