/* Runs `entry` on a stack of its own, started in each way that libraries have.
 * Usage: coroutines SECONDS START [DAMAGE] */
#define _GNU_SOURCE
#include "spin.h"

#include <pthread.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#define STACK_BYTES (1 << 16)

static double seconds;
static const char *start, *damage;

static KEPT void inner(void)
{
    volatile uintptr_t *return_address = (uintptr_t *)__builtin_dwarf_cfa() - 1;
    if (*damage)
        *return_address = strcmp(damage, "zeroed") ? (uintptr_t)&seconds : 0;
    spin(seconds);
    _exit(0);
}

/* Through a pointer, so that the compiler cannot tell that it never returns. */
static void (*volatile call_inner)(void) = inner;

static KEPT void middle(void)
{
    call_inner();
    NO_TAIL_CALL;
}

static KEPT void entry(void)
{
    middle();
    NO_TAIL_CALL;
}

static KEPT void with_makecontext(char *stack)
{
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = stack, .ss_size = STACK_BYTES};
    makecontext(&context, entry, 0);
    setcontext(&context);
}

static KEPT void in_own_frame(void)
{
    char stack[STACK_BYTES];
    with_makecontext(stack);
    NO_TAIL_CALL;
}

/* On the thread's own stack, far from its top and from any caller. */
static KEPT void under_large_frame(void)
{
    char room[2 * STACK_BYTES];
    explicit_bzero(room, sizeof(room));
    call_inner();
    NO_TAIL_CALL;
}

/* None has CFI. Only the last has a symbol that says that it is a function. */
__asm__(".text\n"
        "jump_on: mov %rdi, %rsp\npush %rdx\njmp *%rsi\n"
        "call_on: mov %rdi, %rsp\nxor %ebp, %ebp\ncall *%rsi\nud2\n"
        "enter_trampoline: mov %rdi, %rsp\nlea trampoline(%rip), %rax\njmp *%rax\n"
        ".type trampoline, @function\ntrampoline: call *%rsi\nud2\n"
        ".size trampoline, . - trampoline\n");
void jump_on(char *top, void (*function)(void), uintptr_t return_address);
void call_on(char *top, void (*function)(void));
void enter_trampoline(char *top, void (*function)(void));

static KEPT void *launch(void *unused)
{
    /* A guard page lies above it, as that of the next stack would. */
    char *stack = mmap(NULL, STACK_BYTES + 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(stack, STACK_BYTES, PROT_READ | PROT_WRITE);
    char *top = stack + STACK_BYTES;
    if (!strcmp(start, "makecontext") || !strcmp(start, "thread"))
        with_makecontext(stack);
    else if (!strcmp(start, "deep"))
        under_large_frame();
    else if (!strcmp(start, "inframe"))
        in_own_frame();
    else if (!strcmp(start, "null"))
        jump_on(top, entry, 0);
    else if (!strcmp(start, "poison"))
        jump_on(top, entry, 0xdeaddeaddeaddead);
    else if (!strcmp(start, "data"))
        jump_on(top, entry, (uintptr_t)top - 64);
    else if (!strcmp(start, "function"))
        jump_on(top - 64, entry, (uintptr_t)middle);
    else if (!strcmp(start, "call"))
        call_on(top, entry);
    else if (!strcmp(start, "trampoline"))
        enter_trampoline(top, entry);
    else
        entry();
    return NULL;
}

int main(int argc, char **argv)
{
    seconds = seconds_from(argc, argv);
    start = argv[2];
    damage = argc > 3 ? argv[3] : "";
    pthread_t thread;
    if (!strcmp(start, "thread") || !strcmp(start, "deep"))
        pthread_create(&thread, NULL, launch, NULL), pthread_join(thread, NULL);
    else
        launch(NULL);
    return 0;
}
