/* heap_workers THREADS SIZE CONTENTS LEAK_ONE_IN [PAUSE_US]: a service whose sites all write the
 * same CONTENTS into their blocks: `none`, one `byte`, `all` of it, or a `serial` number. The sites
 * take each other's addresses, and large buffers make the resident size jump. LEAK_ONE_IN may be 0.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define SITE __attribute__((noinline, noipa))
#define FILLING_SECONDS 8
#define BUFFER_SIZE (40 << 20)

static size_t size;
static char contents;
static long leak_one_in, pause_us;
static __thread uint64_t serial;

static inline __attribute__((always_inline)) void *written(void *block)
{
    if (contents == 'b')
        *(char *)block = 1;
    if (contents == 'a')
        memset(block, 'x', size);
    if (contents == 's')
        *(uint64_t *)block = ++serial;
    return block;
}

#define REPLACE(count)                                                                             \
    do {                                                                                           \
        static __thread void *kept[count];                                                         \
        free(kept[round % (count)]);                                                               \
        kept[round % (count)] = written(malloc(size));                                             \
    } while (0)

SITE void parse(void)
{
    free(written(malloc(size)));
}

SITE void queue_briefly(uint64_t round)
{
    REPLACE(4);
}

SITE void queue_longer(uint64_t round)
{
    REPLACE(300);
}

SITE void keep_session(uint64_t round)
{
    REPLACE(5000);
}

SITE void fill_cache(void)
{
    written(malloc(size));
}

SITE void authenticate(uint64_t round)
{
    void *block = written(malloc(size));
    if (!leak_one_in || round % leak_one_in)
        free(block);
}

SITE void *take_buffer(void)
{
    return memset(malloc(BUFFER_SIZE), 1, BUFFER_SIZE / 8);
}

static void *serve(void *unused)
{
    time_t start = time(NULL);
    for (uint64_t round = 0;; round++) {
        parse();
        queue_briefly(round);
        authenticate(round);
        queue_longer(round);
        keep_session(round);
        if (round % 128 == 0 && time(NULL) < start + FILLING_SECONDS)
            fill_cache();
        if (pause_us)
            usleep(pause_us);
    }
}

int main(int argc, char **argv)
{
    size = atol(argv[2]), contents = argv[3][0], leak_one_in = atol(argv[4]);
    pause_us = argc > 5 ? atol(argv[5]) : 0;
    pthread_t thread;
    for (int i = atoi(argv[1]); i > 0; i--)
        pthread_create(&thread, NULL, serve, NULL);
    puts("ready");
    fflush(stdout);
    for (;; usleep(random() % 900000)) {
        void *buffer = take_buffer();
        usleep(random() % 500000);
        free(buffer);
    }
}
