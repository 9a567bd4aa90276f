/* A hash table of sessions: sessions MEGABYTES VALUE_BYTES. For each line on stdin it replaces
 * values for half a second, and prints how many. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

struct session {
    struct session *next;
    char *key, *value;
};

static struct session **table;

static char *filled(size_t size)
{
    return memset(malloc(size), 'x', size);
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    long mean = atol(argv[2]), count = atol(argv[1]) * 1000000 / (mean + 88);
    table = calloc(count, sizeof *table);
    for (long i = 0; i < count; i++) {
        struct session *new = malloc(sizeof *new), **bucket = &table[random() % count];
        *new = (struct session){*bucket, filled(20), filled(1 + random() % (2 * mean))};
        *bucket = new;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    puts("ready");
    while (getchar() != EOF) {
        long done = 0;
        for (double end = seconds() + 0.5; ++done % 256 || seconds() < end;) {
            struct session *found = table[random() % count];
            if (found) {
                free(found->value);
                found->value = filled(1 + random() % (2 * mean));
            }
        }
        printf("%ld\n", done);
    }
}
