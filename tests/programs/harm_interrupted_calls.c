/* A signal arrives inside a tail call, a pool's allocation and a wait for a lock. Its handler makes
 * the same three calls, on a signal stack above the thread's own. With `backtrace` it stays on the
 * thread's stack instead, and checks that it can unwind to the start of the thread. */
#define _GNU_SOURCE
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

#define KEPT __attribute__((noipa))
#define STACK_BYTES (256 << 10)
#define MOST_FRAMES 32
#define ROUNDS 20

/* As HAProxy has them, whose declaration is shipped. */
struct pool_head {
    long unused;
    unsigned size;
    char padding[36], name[16];
};

static struct pool_head pool = {.size = 8, .name = "own"};
static pthread_mutex_t contended = PTHREAD_MUTEX_INITIALIZER, spare = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t turn;
static char *stacks, objects[4 * ROUNDS + 1];
static void *volatile outermost;
static volatile int unwinding, handled, broken, allocated;

static void *outermost_frame(void)
{
    void *frames[MOST_FRAMES];
    return frames[backtrace(frames, MOST_FRAMES) - 1];
}

KEPT void nap(unsigned microseconds)
{
    usleep(microseconds);
}

KEPT void *__pool_alloc(struct pool_head *head, int interrupted)
{
    if (interrupted)
        raise(SIGUSR1);
    return objects + allocated++;
}

static void on_signal(int number)
{
    nap(1);
    __pool_alloc(&pool, 0);
    pthread_mutex_lock(&spare);
    pthread_mutex_unlock(&spare);
    if (unwinding)
        broken += outermost_frame() != outermost;
    handled++;
}

static void *work(void *unused)
{
    stack_t above = {.ss_sp = stacks + STACK_BYTES, .ss_size = STACK_BYTES};
    if (!unwinding)
        sigaltstack(&above, NULL);
    outermost = outermost_frame();
    for (int round = 0; round < ROUNDS; round++) {
        pthread_barrier_wait(&turn);
        nap(20000);
        pthread_barrier_wait(&turn);
        pthread_mutex_lock(&contended);
        pthread_mutex_unlock(&contended);
        __pool_alloc(&pool, 1);
        pthread_barrier_wait(&turn);
    }
    return NULL;
}

static void interrupt(pthread_t thread)
{
    int before = handled;
    usleep(5000);
    pthread_kill(thread, SIGUSR1);
    while (handled == before)
        usleep(500);
}

int main(int argc, char **argv)
{
    unwinding = argc > 1;
    stacks = mmap(0, 2 * STACK_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK};
    sigaction(SIGUSR1, &action, NULL);
    pthread_barrier_init(&turn, NULL, 2);

    pthread_attr_t below;
    pthread_attr_init(&below);
    pthread_attr_setstack(&below, stacks, STACK_BYTES);
    pthread_t thread;
    pthread_create(&thread, &below, work, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        pthread_mutex_lock(&contended);
        pthread_barrier_wait(&turn);
        interrupt(thread);
        pthread_barrier_wait(&turn);
        interrupt(thread);
        pthread_mutex_unlock(&contended);
        pthread_barrier_wait(&turn);
    }
    pthread_join(thread, NULL);
    printf("%d signals, %d objects, %d broken backtraces\n", handled, allocated, broken);
    return broken > 0;
}
