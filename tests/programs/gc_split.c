/* On the Boehm collector, one function allocates and one computes. Of the objects, those from
 * `keep` outlive their first collection. Prints the collector's own counters and pauses as JSON. */
#include <gc.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define KEPT 100000
#define MAX_PAUSES 100000

static void **kept;
static unsigned next;
static long pauses[MAX_PAUSES], count;

static void on_event(GC_EventType event)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long ns = now.tv_sec * 1000000000 + now.tv_nsec;
    if (event == GC_EVENT_START && count < MAX_PAUSES)
        pauses[count] = -ns;
    if (event == GC_EVENT_END && count < MAX_PAUSES)
        pauses[count++] += ns;
}

__attribute__((noipa)) void keep(void)
{
    void *object = GC_MALLOC(200);
    kept[next++ % KEPT] = object;
}

__attribute__((noipa)) void discard(void)
{
    *(volatile char *)GC_MALLOC(200) = 1;
}

__attribute__((noipa)) void allocate(void)
{
    for (int i = 0; i < 10000; i++)
        i % 4 ? discard() : keep();
}

__attribute__((noipa)) unsigned compute(unsigned x)
{
    for (int i = 0; i < 1000000; i++)
        x = x * 31 + (x >> 7);
    return x;
}

int main(int argc, char **argv)
{
    GC_set_on_collection_event(on_event);
    GC_INIT();
    kept = GC_MALLOC(KEPT * sizeof(*kept));
    for (int gigabytes = argc > 2 ? atoi(argv[2]) : 0; gigabytes > 0; gigabytes--)
        if (!GC_expand_hp(1 << 30))
            return 1;
    for (int round = atoi(argv[1]); round > 0; round--) {
        allocate();
        compute(round);
    }
    if (argc > 2)
        GC_gcollect();
    printf("{\"counts\": [%lu], \"bytes\": %zu, \"heap\": %zu, \"pauses\": [",
           (unsigned long)GC_get_gc_no(), GC_get_total_bytes(), GC_get_heap_size());
    for (long i = 0; i < count; i++)
        printf("%s%ld", i ? ", " : "", pauses[i]);
    puts("]}");
}
