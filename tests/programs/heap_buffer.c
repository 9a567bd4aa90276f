/* Grows one buffer by realloc beside churn that forces the probes into windows. It stops growing
 * after so many steps, prints the size, and goes on resizing the buffer to that. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SITE __attribute__((noinline))
#define STEP 100

static char *buffer;
static size_t length = 1 << 20;

SITE void append(size_t more)
{
    buffer = realloc(buffer, length + more);
    memset(buffer + length, 1, more);
    length += more;
}

SITE void churn(void)
{
    free(malloc(64));
    for (volatile int i = 0; i < 500; i++)
        ;
}

int main(int count, char **words)
{
    buffer = memset(malloc(length), 1, length);
    dprintf(1, "ready\n");
    getchar();
    for (long step = 0, steps = atol(words[1]);; step++) {
        append(step < steps ? STEP : 0);
        if (step == steps)
            dprintf(1, "%zu\n", length);
        for (int i = 0; i < 20; i++)
            churn();
    }
}
