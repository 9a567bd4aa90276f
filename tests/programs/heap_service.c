/* A busy service whose blocks all have one size. Each argument after the first turns on a way to
 * use them; the first is for how many seconds the cache fills. It prints its calls a second. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SITE __attribute__((noinline, noipa))
#ifndef LEAK_ONE_IN
#define LEAK_ONE_IN 500
#endif
#define WORDS 8
#define SIZE (WORDS * sizeof(uint64_t))

static uint64_t serial, calls;
static double now, filling;

SITE void *xmalloc(size_t size)
{
    calls++;
    return malloc(size);
}

static void release(void *block)
{
    calls += block != NULL;
    free(block);
}

static uint64_t *filled(uint64_t *block)
{
    serial++;
    for (int i = 0; i < WORDS; i++)
        block[i] = serial * WORDS + i;
    return block;
}

/* Replaces the oldest of `count` blocks. */
#define KEEP(count, block)                                                                         \
    do {                                                                                           \
        static void *kept[count];                                                                  \
        static size_t next;                                                                        \
        release(kept[next]);                                                                       \
        kept[next] = block;                                                                        \
        next = (next + 1) % (count);                                                               \
    } while (0)

/* True about `rate` times a second, if it is asked more often. */
#define PACED(rate)                                                                                \
    ({                                                                                             \
        static uint64_t done;                                                                      \
        done < now *(rate) && ++done;                                                              \
    })

SITE void churn(uint64_t round)
{
    release(filled(xmalloc(SIZE)));
}

SITE void mid_lived(uint64_t round)
{
    KEEP(50000, filled(xmalloc(SIZE)));
}

SITE void cache(uint64_t round)
{
    if (now < filling && round % 100 == 0)
        filled(xmalloc(SIZE));
}

SITE void leak(uint64_t round)
{
    void *block = filled(xmalloc(SIZE)); /* the leaking line */
    if (round % LEAK_ONE_IN)
        release(block);
}

SITE void no_leak(uint64_t round)
{
    release(filled(xmalloc(SIZE)));
}

SITE void constant_leak(uint64_t round)
{
    void *block = memset(xmalloc(SIZE), 7, SIZE);
    if (round % 500 != 250)
        release(block);
}

/* Every leaked block holds a counter that keeps running. */
SITE void counting_leak(uint64_t round)
{
    static uint64_t *blocks[1 << 22], count, next;
    if (round % 300 == 0 && count < 1 << 22)
        blocks[count++] = filled(xmalloc(SIZE));
    blocks[next = (next + 1) % count][0]++;
}

SITE void refilled(uint64_t round)
{
    KEEP(50000, memset(xmalloc(SIZE), 1, SIZE));
}

SITE void unwritten(uint64_t round)
{
    KEEP(50000, xmalloc(SIZE));
}

/* Larger than glibc's fast bins and freed oldest first, so that each merges with the one before. */
SITE void merged(uint64_t round)
{
    static void *blocks[1 << 16];
    static size_t count;
    if (now < filling && round % 200 == 0 && count < 1 << 16)
        blocks[count++] = filled(xmalloc(2000));
    for (size_t i = 0; now >= filling && i < count; i++)
        release(blocks[i]);
    count = now < filling ? count : 0;
}

/* Of a size that nothing else uses, so that nothing overwrites them. */
SITE void burst(uint64_t round)
{
    static void *blocks[1 << 21];
    static size_t count;
    if (now < 2 * filling && round % 100 == 0 && count < 1 << 21)
        blocks[count++] = filled(xmalloc(96));
    while (now >= 2 * filling && count)
        release(blocks[--count]);
}

/* A block is replaced at random, after about half of the filling time. */
SITE void evicting(uint64_t round)
{
    static void *blocks[1 << 15];
    if (round % 16 == 0 && PACED(2 * (1 << 15) / filling)) {
        void **place = &blocks[random() % (1 << 15)];
        release(*place);
        *place = filled(xmalloc(SIZE));
    }
}

static const struct {
    const char *name;
    void (*use)(uint64_t);
} ways[] = {
#define WAY(name)                                                                                  \
    {                                                                                              \
#name, name                                                                                \
    }
    WAY(churn),     WAY(mid_lived),     WAY(cache),         WAY(leak),
    WAY(no_leak),   WAY(constant_leak), WAY(counting_leak), WAY(refilled),
    WAY(unwritten), WAY(merged),        WAY(burst),         WAY(evicting),
};

static double seconds(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    void (*uses[32])(uint64_t);
    int count = 0;
    filling = atof(argv[1]);
    for (int i = 2; i < argc; i++) {
        for (size_t j = 0; j < sizeof ways / sizeof *ways; j++) {
            if (!strcmp(argv[i], ways[j].name))
                uses[count++] = ways[j].use;
        }
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    double start = getchar() == EOF ? 0 : seconds(), reported = 0;
    for (uint64_t round = 0; start; round++) {
        for (int i = 0; i < count; i++)
            uses[i](round);
        if (round % 64 == 0 && (now = seconds() - start) > reported + 1) {
            printf("%.0f\n", calls / (now - reported));
            reported = now, calls = 0;
        }
    }
}
