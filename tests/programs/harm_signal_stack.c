/* A thread allocates while a timer's handler maps memory, on a signal stack above the thread's own.
 * With `backtrace`, the handler also checks that it can unwind to the start of the thread. */
#define _GNU_SOURCE
#include "heap_ledger.h"
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/time.h>

#define STACK_BYTES (256 << 10)
#define TICKS 4000
#define MOST_FRAMES 32

static char *stacks;
static int unwinding;
static void *volatile block, *volatile outermost;
static volatile long ticks, broken;

static void *outermost_frame(void)
{
    void *frames[MOST_FRAMES];
    return frames[backtrace(frames, MOST_FRAMES) - 1];
}

static void on_tick(int number)
{
    munmap(mmap(0, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
    if (unwinding)
        broken += outermost_frame() != outermost;
    ticks++;
}

static void mask_timer(int how)
{
    sigset_t timer;
    sigemptyset(&timer);
    sigaddset(&timer, SIGALRM);
    pthread_sigmask(how, &timer, NULL);
}

SITE void *allocate(void *unused)
{
    stack_t above = {.ss_sp = stacks + STACK_BYTES, .ss_size = STACK_BYTES};
    if (!unwinding)
        sigaltstack(&above, NULL);
    outermost = outermost_frame();
    mask_timer(SIG_UNBLOCK);
    for (size_t i = 0; ticks < TICKS; i++) {
        block = malloc(64 + i % 1000);
        free(block);
    }
    mask_timer(SIG_BLOCK);
    return NULL;
}

int main(int argc, char **argv)
{
    unwinding = argc > 1;
    stacks = mmap(0, 2 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction action = {.sa_handler = on_tick, .sa_flags = SA_ONSTACK | SA_RESTART};
    sigaction(SIGALRM, &action, NULL);
    mask_timer(SIG_BLOCK);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL);

    pthread_attr_t below;
    pthread_attr_init(&below);
    pthread_attr_setstack(&below, stacks, STACK_BYTES);
    pthread_t thread;
    pthread_create(&thread, &below, allocate, NULL);
    pthread_join(thread, NULL);
    printf("%ld broken backtraces\n", broken);
    return broken > 0;
}
