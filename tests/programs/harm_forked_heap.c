/* Fills blocks and forks. The child, which shares every page, lists them and then waits.
 * Of the last four, one is freed, one unmapped, one never touched, and one a file's that is not
 * read. */
#define _GNU_SOURCE
#include "heap_ledger.h"
#include <sys/mman.h>
#include <sys/wait.h>

#define BLOCKS 2000
#define BYTES 4000

static void *blocks[BLOCKS];

int main(void)
{
    for (int i = 0; i < BLOCKS - 3; i++)
        blocks[i] = memset(malloc(BYTES), 1, BYTES);
    char *guard = malloc(BYTES);
    free(blocks[BLOCKS - 4]);
    int file = memfd_create("block", 0);
    if (write(file, blocks[0], BYTES) != BYTES)
        abort();
    blocks[BLOCKS - 1] = mmap(0, BYTES, PROT_READ, MAP_SHARED, file, 0);
    for (int i = BLOCKS - 3; i < BLOCKS - 1; i++)
        blocks[i] = mmap(0, BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(blocks[BLOCKS - 3], BYTES);
    if (fork())
        return wait(NULL) < 0;
    char line[32];
    for (int i = 0; i < BLOCKS; i++) {
        if (write(1, line, snprintf(line, sizeof line, "%lu ", (uintptr_t)blocks[i])) < 0)
            abort();
    }
    snprintf(line, sizeof line, "%d", getpid());
    pause_at(line);
    return !guard;
}
