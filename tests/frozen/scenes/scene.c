/* One thread waits in a signal handler under a callback from the C library. The other waits under
 * frames whose size varies. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* Each function lists itself on entry, which gives a backtrace without any unwinding. */
static __thread const char *entered[16];
static __thread int depth;
#define ENTER() (entered[depth++] = __func__)
#define FUNCTION __attribute__((noinline)) static

FUNCTION void await_input(void)
{
    ENTER();
    char line[512];
    int size = sprintf(line, "{\"tid\": %d, \"calls\": [", gettid());
    for (int i = depth - 1; i >= 0; i--)
        size += sprintf(line + size, "[\"%s\"]%s", entered[i], i ? ", " : "]}\n");
    if (write(1, line, size) == size)
        depth = read(0, line, 1);
}

FUNCTION void handle(int number)
{
    ENTER();
    await_input();
    depth--;
}

FUNCTION int compare(const void *left, const void *right)
{
    ENTER();
    raise(SIGUSR1);
    return depth--;
}

FUNCTION void with_realigned_stack(int size)
{
    ENTER();
    volatile char aligned[64] __attribute__((aligned(64))), varying[size];
    aligned[0] = varying[0] = 0;
    await_input();
    depth -= aligned[0] + varying[0];
}

FUNCTION void *second_thread(void *unused)
{
    ENTER();
    volatile char large[20000];
    large[0] = 100;
    with_realigned_stack(large[0]);
    depth--;
    return NULL;
}

int main(void)
{
    ENTER();
    puts("{\"threads\": 2}");
    fflush(stdout);
    signal(SIGUSR1, handle);
    pthread_t thread;
    pthread_create(&thread, NULL, second_thread, NULL);
    char pair[] = "ab";
    qsort(pair, 2, 1, compare);
    return depth;
}
