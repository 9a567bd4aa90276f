/* Unmaps parts of mappings, each kind in a function of its own, and says when it has done so. */
#include <stdio.h>
#include <sys/mman.h>

#define SITE __attribute__((noinline))
#define PAGE 4096ul
#define MAP(pages) mmap(0, (pages)*PAGE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)

static char *older[2];

SITE void both_ends(void)
{
    char *start = MAP(16);
    munmap(start, 3 * PAGE);
    munmap(start + 7 * PAGE, 9 * PAGE);
}

SITE void middle(void)
{
    char *start = MAP(16);
    munmap(start + 2 * PAGE, 5 * PAGE - 1);
}

SITE void piece_by_piece(void)
{
    char *start = MAP(16);
    munmap(start + 4 * PAGE, 4 * PAGE);
    munmap(start, 4 * PAGE);
    munmap(start + 8 * PAGE, PAGE);
    munmap(start + 9 * PAGE, 7 * PAGE);
}

SITE void tail_much_later(int which)
{
    older[which] = MAP(16);
}

SITE void refused(void)
{
    char *start = MAP(16);
    munmap(start, 0);
    munmap(start + 1, PAGE);
}

int main(void)
{
    dprintf(1, "ready\n");
    getchar();
    tail_much_later(0);
    tail_much_later(1);
    both_ends();
    middle();
    piece_by_piece();
    refused();
    munmap(older[0] + 10 * PAGE, 6 * PAGE);
    dprintf(1, "done\n");
    getchar();
}
