/* A service with churn and a full cache, paced by the clock. Each argument turns on a leak. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define SITE __attribute__((noinline, noipa))
#define TICKS_A_SECOND 200
#define SESSIONS 20000

struct node {
    struct node *next;
    long words[14];
};

static void *sessions[SESSIONS], *volatile sink, *volatile images[1000];
static struct queue {
    struct node *head;
} *volatile queue;
static char *volatile journal;
static long serial;

static void *filled(void *block, size_t size)
{
    memset(block, 1, size);
    ((long *)block)[1] = ++serial;
    return block;
}

SITE void session_put(long tick)
{
    static long next;
    free(sessions[next % SESSIONS]);
    sessions[next++ % SESSIONS] = filled(malloc(120), 120);
}

SITE void churn(long tick)
{
    for (int i = 0; i < 20; i++)
        free(sink = filled(malloc(120), 120));
}

/* 200 KB a second. */
SITE void lose(long tick)
{
    sink = filled(malloc(1000), 1000);
}

/* 120 KB a second, at the head of a list that hangs from the heap. */
SITE void enqueue(long tick)
{
    for (int i = 0; i < 5; i++) {
        struct node *node = filled(malloc(sizeof *node), sizeof *node);
        node->next = queue->head;
        queue->head = node;
    }
}

/* 400 KB a second, in one block. */
SITE void journal_append(long tick)
{
    journal = realloc(journal, (tick + 1) * 2000);
    memset(journal + tick * 2000, 1, 2000);
}

/* 1 MB a second, in rare, huge blocks. */
SITE void load_image(long tick)
{
    if (tick % TICKS_A_SECOND == 0)
        images[tick / TICKS_A_SECOND % 1000] = filled(malloc(1000000), 1000000);
}

int main(int argc, char **argv)
{
    const char *names[] = {"lose", "enqueue", "journal_append", "load_image"};
    void (*ways[])(long) = {lose, enqueue, journal_append, load_image};
    queue = calloc(1, sizeof *queue);
    for (int i = 0; i < SESSIONS; i++)
        session_put(0);
    puts("ready");
    fflush(stdout);
    struct timespec next;
    clock_gettime(CLOCK_MONOTONIC, &next);
    for (long tick = 0;; tick++) {
        session_put(tick);
        churn(tick);
        for (int i = 1; i < argc; i++) {
            for (size_t way = 0; way < sizeof ways / sizeof *ways; way++) {
                if (!strcmp(argv[i], names[way]))
                    ways[way](tick);
            }
        }
        if ((next.tv_nsec += 1000000000 / TICKS_A_SECOND) >= 1000000000)
            next.tv_nsec -= 1000000000, next.tv_sec++;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &next, NULL);
    }
}
