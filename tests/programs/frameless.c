/* Spins in generated code that leaves an outer function's frame pointer in the register.
 * Usage: frameless SECONDS WAY */
#include "spin.h"

#include <string.h>
#include <sys/mman.h>

#define NO_FRAME_POINTER __attribute__((optimize("omit-frame-pointer")))
#define FRAME_POINTER __attribute__((optimize("no-omit-frame-pointer")))

typedef void Code(long);

/* push rbx; 1: dec rdi; jnz 1b; pop rbx; ret */
#define FRAMELESS "\x53\x48\xff\xcf\x75\xfb\x5b\xc3"
/* push rbp; mov rbp, rsp; call 1f; pop rbp; ret; 1: */
#define FRAMED_CALLER "\x55\x48\x89\xe5\xe8\x02\x00\x00\x00\x5d\xc3"
/* push rbp; mov rbp, rsp; sub rsp, 256 * SIZE; 1: dec rdi; jnz 1b; leave; ret */
#define ROOMY(SIZE) "\x55\x48\x89\xe5\x48\x81\xec\x00" SIZE "\x00\x00\x48\xff\xcf\x75\xfb\xc9\xc3"

static Code *volatile code;
static double seconds;

ALWAYS_INLINE void repeat(void)
{
    for (double end = thread_seconds() + seconds; thread_seconds() < end;)
        code(3000000);
}

static KEPT FRAME_POINTER void framed(void)
{
    repeat();
}

static KEPT NO_FRAME_POINTER void unframed(void)
{
    repeat();
}

static KEPT FRAME_POINTER void over_unframed(void)
{
    unframed();
    NO_TAIL_CALL;
}

/* As a stub in the PLT does. */
__asm__(".text\n.type passes_on, @function\npasses_on: .cfi_startproc\njmp *%rdi\n.cfi_endproc\n");
void passes_on(void (*function)(void));

/* Leaves return addresses where the locals of later frames will be. */
static KEPT FRAME_POINTER void litter(long depth)
{
    static Code *volatile self = litter;
    if (depth)
        self(depth - 1);
    NO_TAIL_CALL;
}

static KEPT FRAME_POINTER void over_litter(long depth)
{
    for (double end = thread_seconds() + seconds; thread_seconds() < end;) {
        litter(depth);
        code(3000000);
    }
}

int main(int argc, char **argv)
{
    seconds = seconds_from(argc, argv);
    const char *way = argv[2];
    char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!strcmp(way, "litter"))
        memcpy(page, ROOMY("\x10"), sizeof(ROOMY("\x10")));
    else if (!strcmp(way, "crowded"))
        memcpy(page, ROOMY("\xf0"), sizeof(ROOMY("\xf0")));
    else if (!strcmp(way, "generated"))
        memcpy(page, FRAMED_CALLER FRAMELESS, sizeof(FRAMED_CALLER FRAMELESS));
    else
        memcpy(page, FRAMELESS, sizeof(FRAMELESS));
    mprotect(page, 4096, PROT_READ | PROT_EXEC);
    code = (Code *)page;

    void (*volatile computed)(void) = over_unframed;
    if (!strcmp(way, "litter"))
        over_litter(100);
    else if (!strcmp(way, "crowded"))
        over_litter(4000);
    else if (!strcmp(way, "between"))
        over_unframed();
    else if (!strcmp(way, "computed"))
        computed();
    else if (!strcmp(way, "stub"))
        passes_on(over_unframed);
    else
        framed();
    return 0;
}
