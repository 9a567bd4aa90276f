/* Threads that wait in known ways, and time that themselves.
 *
 *   waits SECONDS SCENE...
 *
 * Prints "ready", starts the scenes at a line on stdin, and then prints its figures as JSON. */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline, noclone))
#define US 1000L
#define MS 1000000L
#define COUNT(array) (sizeof(array) / sizeof(*(array)))

/* clang-format off */
#define FIGURES(X)                                                                                 \
    X(short_naps)                                                                                  \
    X(long_nap) X(nap_wakeups) X(lock_wait) X(lock_held) X(lock_calls) X(rwlock_wait)              \
    X(write_held) X(read_held) X(recursive_held) X(try_held) X(timed_held) X(around_cond_held) \
    X(cond_wait) X(rounds) X(quick_wait) X(slow_wait) X(rare_nap) X(crowd_waited)          \
    X(cancelled) X(locks) X(allocating) X(batches) X(lock_off_cpu)
/* clang-format on */
#define DECLARE(name) static _Atomic long name;
FIGURES(DECLARE)

static long deadline;

static long clock_ns(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000 * MS + time.tv_nsec;
}

static long now(void)
{
    return clock_ns(CLOCK_MONOTONIC);
}

/* The clock that stands still while the thread waits for a CPU. */
static long now_unqueued(void)
{
    long ran, queued, again, time;
    char line[64] = "";
    static __thread FILE *file;
    if (!file && !(file = fopen("/proc/thread-self/schedstat", "r")))
        abort();
    for (again = -1;; again = queued) {
        time = now();
        if (pread(fileno(file), line, sizeof(line) - 1, 0) <= 0 ||
            sscanf(line, "%ld %ld", &ran, &queued) != 2)
            abort();
        if (queued == again)
            return time - queued;
    }
}

static void spin(long ns)
{
    for (long end = now() + ns; now() < end;) {
    }
}

static long nap(long ns)
{
    long start = now_unqueued();
    nanosleep(&(struct timespec){ns / (1000 * MS), ns % (1000 * MS)}, NULL);
    return now_unqueued() - start;
}

static struct timespec in_a_minute(void)
{
    return (struct timespec){time(NULL) + 60, 0};
}

APART void nap_briefly(void)
{
    short_naps += nap(5 * MS);
}

APART void nap_at_length(void)
{
    long_nap += nap(400 * MS);
}

static void *napper(void *unused)
{
    struct rusage usage;
    nap_at_length();
    while (now() < deadline)
        nap_briefly();
    getrusage(RUSAGE_THREAD, &usage);
    nap_wakeups = usage.ru_nvcsw;
    return NULL;
}

static pthread_mutex_t contended = PTHREAD_MUTEX_INITIALIZER;

#define ALLOCATING(name, size)                                                                     \
    APART void name(void)                                                                          \
    {                                                                                              \
        void *volatile block = malloc(size);                                                       \
        free(block);                                                                               \
    }
ALLOCATING(allocate_inside, 100)
ALLOCATING(allocate_outside, 200)
ALLOCATING(allocate_both, 300)

APART void update_account(void)
{
    long asked = now(), ran = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    pthread_mutex_lock(&contended);
    ran = clock_ns(CLOCK_THREAD_CPUTIME_ID) - ran;
    long got = now();
    allocate_inside();
    allocate_both();
    usleep(20000);
    lock_held += now() - got;
    pthread_mutex_unlock(&contended);
    lock_wait += got - asked;
    lock_off_cpu += got - asked - ran;
    lock_calls++;
}

static void *contender(void *unused)
{
    while (now() < deadline) {
        update_account();
        allocate_outside();
        for (int i = 0; i < 3; i++)
            allocate_both();
        usleep(1000);
    }
    return NULL;
}

static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;

APART void write_table(void)
{
    long asked = now();
    pthread_rwlock_wrlock(&table);
    long got = now();
    usleep(20000);
    write_held += now() - got;
    pthread_rwlock_unlock(&table);
    rwlock_wait += got - asked;
}

APART void read_table(void)
{
    long asked = now();
    pthread_rwlock_rdlock(&table);
    long got = now();
    usleep(10000);
    read_held += now() - got;
    pthread_rwlock_unlock(&table);
    rwlock_wait += got - asked;
}

static void *writer(void *unused)
{
    for (; now() < deadline; usleep(2000))
        write_table();
    return NULL;
}

static void *reader(void *unused)
{
    for (; now() < deadline; usleep(2000))
        read_table();
    return NULL;
}

APART void hold_recursively(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    long got = now();
    pthread_mutex_lock(mutex);
    usleep(5000);
    pthread_mutex_unlock(mutex);
    usleep(5000);
    pthread_mutex_unlock(mutex);
    recursive_held += now() - got;
}

APART void fail_to_lock(pthread_mutex_t *mutex)
{
    if (pthread_mutex_trylock(mutex) != EBUSY)
        abort();
}

APART void hold_by_trying(pthread_mutex_t *mutex)
{
    if (pthread_mutex_trylock(mutex))
        abort();
    long got = now();
    fail_to_lock(mutex);
    usleep(5000);
    pthread_mutex_unlock(mutex);
    try_held += now() - got;
}

APART void hold_with_timeout(pthread_mutex_t *mutex)
{
    struct timespec limit = in_a_minute();
    if (pthread_mutex_timedlock(mutex, &limit))
        abort();
    long got = now();
    usleep(5000);
    pthread_mutex_unlock(mutex);
    timed_held += now() - got;
}

APART void hold_around_cond(pthread_mutex_t *mutex)
{
    static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(mutex);
    long got = now();
    usleep(5000);
    long limit = clock_ns(CLOCK_REALTIME) + 20 * MS, began = now();
    pthread_cond_timedwait(&never, mutex,
                           &(struct timespec){limit / (1000 * MS), limit % (1000 * MS)});
    long waited = now() - began;
    usleep(5000);
    pthread_mutex_unlock(mutex);
    around_cond_held += now() - got - waited;
    cond_wait += waited;
}

static void *variants(void *unused)
{
    pthread_mutex_t plain = PTHREAD_MUTEX_INITIALIZER, recursive;
    pthread_mutexattr_t kind;
    pthread_mutexattr_init(&kind);
    pthread_mutexattr_settype(&kind, PTHREAD_MUTEX_RECURSIVE);
    pthread_mutex_init(&recursive, &kind);
    while (now() < deadline) {
        hold_recursively(&recursive);
        hold_by_trying(&plain);
        hold_with_timeout(&plain);
        hold_around_cond(&plain);
    }
    return NULL;
}

static void count_cancellation(void *mutex)
{
    cancelled++;
    pthread_mutex_unlock(mutex);
}

/* With -fexceptions, the handler runs only if the stack can be unwound. */
static void *await_cancellation(void *unused)
{
    static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
    pthread_mutex_lock(&mutex);
    pthread_cleanup_push(count_cancellation, &mutex);
    for (;;)
        pthread_cond_wait(&never, &mutex);
    pthread_cleanup_pop(0);
    return NULL;
}

static void *canceller(void *unused)
{
    pthread_t victim;
    pthread_create(&victim, NULL, await_cancellation, NULL);
    usleep(300000);
    pthread_cancel(victim);
    pthread_join(victim, NULL);
    return NULL;
}

static void keep_to_one_cpu(void)
{
    cpu_set_t set;
    sched_getaffinity(0, sizeof(set), &set);
    int first = 0;
    while (!CPU_ISSET(first, &set))
        first++;
    CPU_ZERO(&set);
    CPU_SET(first, &set);
    sched_setaffinity(0, sizeof(set), &set);
}

APART void *crowd(void *unused)
{
    keep_to_one_cpu();
    long unqueued = now_unqueued(), start = now();
    spin(deadline - start);
    crowd_waited += now() - start - (now_unqueued() - unqueued);
    return NULL;
}

/* Work, of which the probes may take their share. */
APART void *computer(void *unused)
{
    spin(deadline - now());
    return NULL;
}

/* Two threads on one CPU, which switch as fast as they can. */
static int there[2], back[2];

static long ask(char work)
{
    long start = now();
    if (write(there[1], &work, 1) != 1 || read(back[0], &work, 1) != 1)
        abort();
    return now() - start;
}

APART void ask_quickly(void)
{
    quick_wait += ask(0);
}

APART void ask_slowly(void)
{
    slow_wait += ask(1);
}

APART void nap_rarely(void)
{
    rare_nap += nap(20 * MS);
}

static void *ping(void *unused)
{
    keep_to_one_cpu();
    for (; now() < deadline; rounds++)
        if (rounds % 20000 == 19999)
            nap_rarely();
        else if (rounds % 16)
            ask_quickly();
        else
            ask_slowly();
    close(there[1]);
    return NULL;
}

static void *pong(void *unused)
{
    keep_to_one_cpu();
    for (char work; read(there[0], &work, 1) == 1 && (spin(work * 20 * US), 1);)
        if (write(back[1], &work, 1) != 1)
            abort();
    return NULL;
}

static void *hammer(void *unused)
{
    pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
    for (; now() < deadline; locks += 100)
        for (int i = 0; i < 100; i++) {
            pthread_mutex_lock(&mutex);
            pthread_mutex_unlock(&mutex);
        }
    return NULL;
}

APART void handle_batch(void)
{
    static void *blocks[4096];
    long start = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    for (size_t i = 0; i < COUNT(blocks); i++)
        blocks[i] = aligned_alloc(256, 1100 + i % 7 * 64);
    for (size_t i = 0; i < COUNT(blocks); i++)
        free(blocks[i * 1237 % COUNT(blocks)]);
    allocating += clock_ns(CLOCK_THREAD_CPUTIME_ID) - start;
    spin(MS / 2);
    batches++;
}

static void *batcher(void *unused)
{
    while (allocating < 1000 * MS)
        handle_batch();
    return NULL;
}

/* These two never end. They start before "ready". */
static pthread_mutex_t forks[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};

APART void *deadlocked(void *unused)
{
    static _Atomic int seated, holding;
    int seat = seated++;
    pthread_mutex_lock(&forks[seat]);
    for (holding++; holding < 2;)
        usleep(1000);
    pthread_mutex_lock(&forks[!seat]);
    abort();
}

APART void *idle(void *unused)
{
    static sem_t never;
    sem_init(&never, 0, 0);
    for (;;)
        sem_wait(&never);
}

static const struct scene {
    const char *name;
    void *(*run)(void *);
    int endless;
} scenes[] = {
    {"napper", napper},   {"contender", contender}, {"writer", writer},
    {"reader", reader},   {"variants", variants},   {"canceller", canceller},
    {"crowd", crowd},     {"ping", ping},           {"pong", pong},
    {"hammer", hammer},   {"idle", idle, 1},        {"deadlocked", deadlocked, 1},
    {"batcher", batcher}, {"computer", computer},
};

static int start_scenes(char **names, int endless, pthread_t *threads)
{
    int count = 0;
    for (; *names; names++)
        for (const struct scene *scene = scenes; scene < scenes + COUNT(scenes); scene++)
            if (!strcmp(*names, scene->name) && scene->endless == endless) {
                pthread_create(&threads[count], NULL, scene->run, NULL);
                pthread_setname_np(threads[count++], scene->name);
            }
    return count;
}

int main(int argc, char **argv)
{
    pthread_t threads[argc];
    if (pipe(there) || pipe(back))
        abort();
    if (start_scenes(argv + 2, 1, threads))
        usleep(50000);
    puts("ready");
    fflush(stdout);
    getchar();
    deadline = now() + atof(argv[1]) * 1000 * MS;
    for (int count = start_scenes(argv + 2, 0, threads); count--;)
        pthread_join(threads[count], NULL);
#define PRINT(name) printf("\"" #name "\": %ld, ", name);
    printf("{");
    FIGURES(PRINT)
    printf("\"cpu\": %ld}\n", clock_ns(CLOCK_PROCESS_CPUTIME_ID));
}
