/* Threads that allocate at different paces; each argument starts one kind. They run from the
 * start. The ledger covers the time from the first line of input to the second. */
#include "heap_ledger.h"
#include <pthread.h>
#include <semaphore.h>

#define BURST 500
#define WORKERS 24

static volatile int stopped, counting;
static sem_t requests;

/* The ledger's own functions would take longer than malloc. */
struct counter {
    const char *function;
    size_t size;
    volatile uint64_t blocks;
    uint64_t before;
} __attribute__((aligned(64)));

#define KINDS(EACH)                                                                                \
    EACH(tight, 32)                                                                                \
    EACH(busy, 64)                                                                                 \
    EACH(steady, 1024)                                                                             \
    EACH(brisk, 256)                                                                               \
    EACH(quiet, 4096)                                                                              \
    EACH(light, 100)                                                                               \
    EACH(dense, 128)                                                                               \
    EACH(clumps, 96)                                                                               \
    EACH(phases, 80)                                                                               \
    EACH(calm, 1000)                                                                               \
    EACH(sudden, 120)                                                                              \
    EACH(pool, 200)

#define DEFINE_SITE(kind, bytes)                                                                   \
    static struct counter kind##_counter = {#kind "_site", bytes};                                 \
    SITE void *kind##_site(void)                                                                   \
    {                                                                                              \
        void *block = malloc(bytes);                                                               \
        kind##_counter.blocks++;                                                                   \
        return block;                                                                              \
    }
KINDS(DEFINE_SITE)

static void compute(int steps)
{
    for (volatile int step = 0; step < steps; step++)
        ;
}

static void allocate_many(void *(*site)(void))
{
    void *blocks[BURST];
    for (int i = 0; i < BURST; i++)
        blocks[i] = site();
    for (int i = 0; i < BURST; i++)
        free(blocks[i]);
}

static void tight(void)
{
    free(tight_site());
}

static void busy(void)
{
    free(busy_site());
    compute(100);
}

static void steady(void)
{
    free(steady_site());
    compute(5000);
}

static void brisk(void)
{
    free(brisk_site());
    compute(2000);
}

static void quiet(void)
{
    free(quiet_site());
    usleep(1000);
}

static void light(void)
{
    for (int i = 0; i < 200; i++) {
        free(light_site());
        compute(3000);
    }
    usleep(20000);
}

static void dense(void)
{
    allocate_many(dense_site);
    usleep(500);
}

static void clumps(void)
{
    allocate_many(clumps_site);
    compute(1000000);
}

static void phases(void)
{
    for (int i = 0; i < 50000; i++) {
        free(phases_site());
        compute(1000);
    }
    compute(150000000);
}

static void calm(void)
{
    free(calm_site());
    compute(10000000);
}

/* One burst, three seconds into the count. */
static void sudden(void)
{
    while (!counting)
        usleep(10000);
    sleep(3);
    for (int i = 0; i < 10; i++)
        allocate_many(sudden_site);
    pause();
}

static void *serve(void *unused)
{
    while (!sem_wait(&requests) && !stopped) {
        for (int i = 0; i < 100; i++) {
            free(pool_site());
            compute(2000);
        }
    }
    return NULL;
}

static void pool(void)
{
    static int workers;
    pthread_t thread;
    for (; workers < WORKERS; workers++)
        pthread_create(&thread, NULL, serve, NULL);
    sem_post(&requests);
    usleep(1000);
}

static void *repeat(void *step)
{
    while (!stopped)
        ((void (*)(void))step)();
    return NULL;
}

#define LIST(kind, bytes) {#kind, kind, &kind##_counter},
static const struct {
    const char *name;
    void (*step)(void);
    struct counter *counter;
} kinds[] = {KINDS(LIST)};
#define KIND_COUNT (sizeof kinds / sizeof *kinds)

int main(int argc, char **argv)
{
    sem_init(&requests, 0, 0);
    pthread_t thread;
    for (int i = 1; i < argc; i++) {
        for (size_t k = 0; k < KIND_COUNT; k++) {
            if (!strcmp(argv[i], kinds[k].name))
                pthread_create(&thread, NULL, repeat, kinds[k].step);
        }
    }
    pause_at("ready");
    for (size_t k = 0; k < KIND_COUNT; k++)
        kinds[k].counter->before = kinds[k].counter->blocks;
    counting = 1;
    pause_at("counting");
    stopped = 1;
    for (size_t k = 0; k < KIND_COUNT; k++) {
        struct counter *counter = kinds[k].counter;
        uint64_t blocks = counter->blocks - counter->before;
        if (blocks)
            *open_account(counter->function) =
                (struct account){counter->function, blocks, blocks * counter->size};
    }
    print_accounts();
}
