/* A target for probes that checks every result, so that any harm shows.
 *
 *   probed count N      N calls of each function
 *   probed busy THREADS calls until stdin ends; forks, takes signals and allocates meanwhile
 *   probed orphan 1     the same, after its main thread has exited
 *   probed leave 1      an orphan, from a line on stdin
 *   probed jailed 1     the same, under a seccomp filter that kills for unknown system calls
 *   probed surge US     slow until a line comes on stdin, then busy
 *   probed family N     N calls; then, each after a line on stdin, N in a child, N more after
 *                       an exec, and N of `inflateEnd` from a library that it opens
 *   probed populate MB  busy, while another thread keeps populating this much memory
 *   probed seldom MS    computes, with a call every MS milliseconds of CPU time; busy after a line
 *   probed spawn 0      after a line on stdin, forks a busy child, which prints its PID
 *   probed slow US      a call every US microseconds until stdin ends
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

/* pushed: starts with a push. moved: has moved sp and both arguments before its first branch.
 * stepped: has nothing that the kernel emulates. forked: leaves by a conditional tail call. */
asm(".macro begin name\n.p2align 4\n.globl \\name\n.type \\name, @function\n\\name: "
    ".cfi_startproc\n.endm\n"
    ".macro end name\n.cfi_endproc\n.size \\name, . - \\name\n.endm\n"
    ".text\n"
    "begin pushed\n push %rbx\n .cfi_adjust_cfa_offset 8\n lea (%rdi,%rsi), %rax\n"
    " pop %rbx\n .cfi_adjust_cfa_offset -8\n ret\n end pushed\n"
    "begin moved\n sub $24, %rsp\n .cfi_adjust_cfa_offset 24\n mov %rdi, %rax\n add $7, %rsi\n"
    " xor %edi, %edi\n jne 1f\n lea -7(%rax,%rsi), %rax\n"
    "1: add $24, %rsp\n .cfi_adjust_cfa_offset -24\n ret\n end moved\n"
    "begin stepped\n sub $8, %rsp\n .cfi_adjust_cfa_offset 8\n lea (%rdi,%rsi), %rax\n"
    " add $8, %rsp\n .cfi_adjust_cfa_offset -8\n ret\n end stepped\n"
    "begin forked\n test $1, %dil\n jne stepped\n lea (%rdi,%rsi), %rax\n ret\n end forked\n");
long pushed(long, long), moved(long, long), stepped(long, long), forked(long, long);

unsigned short semaphore __attribute__((section(".probes")));
int global = -5;
static volatile int over, told;

static void require(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "harmed: %s\n", what);
        _exit(1);
    }
}

/* What <sys/sdt.h> expands to, with a register, a stack slot, a constant and a global. */
__attribute__((noinline)) static void marked(long number)
{
    volatile short small = -2;
    if (*(volatile unsigned short *)&semaphore)
        asm volatile("1: nop\n.pushsection .note.stapsdt, \"\", \"note\"\n.balign 4\n"
                     ".4byte 8, 3f - 2f, 3\n.asciz \"stapsdt\"\n2: .8byte 1b, 0, semaphore\n"
                     ".asciz \"probed\"\n.asciz \"mark\"\n"
                     ".asciz \"8@%0 -2@%1 4@$9 -4@global(%%rip)\"\n3: .balign 4\n.popsection"
                     :
                     : "r"(number), "m"(small));
}

__attribute__((noinline)) void rare(void)
{
    asm volatile("");
}

__attribute__((noinline)) long outer(long number)
{
    require(pushed(number, 1) == number + 1, "pushed");
    require(moved(number, 2) == number + 2, "moved");
    require(stepped(number, 3) == number + 3, "stepped");
    require(forked(number, 4) == number + 4, "forked");
    marked(number);
    char *volatile block = malloc(24);
    free(block);
    return number;
}

static void on_timer(int number)
{
    require(pushed(number, 1) == number + 1, "in a signal handler");
}

static void *work(void *forks)
{
    for (long number = 0; !over; number++) {
        require(outer(number) == number, "outer");
        if (forks && number % 200000 == 0) {
            int status, child = fork();
            if (!child)
                _exit(outer(7) != 7);
            require(waitpid(child, &status, 0) == child && status == 0, "a child");
        }
    }
    return NULL;
}

static void *await_end(void *unused)
{
    char byte;
    while (read(0, &byte, 1))
        told = 1;
    over = 1;
    return NULL;
}

static void *populate(void *megabytes)
{
    long size = (long)megabytes << 20, flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE;
    while (!over)
        munmap(mmap(NULL, size, PROT_WRITE, flags, -1, 0), size);
    return NULL;
}

static void jail(void)
{
    /* Kills if the system call's number is 335 (uretprobe) or 336 (uprobe). */
    unsigned long steps[] = {0x20, 0x15 | 1 << 16 | 335ul << 32, 0x15 | 1 << 24 | 336ul << 32,
                             0x06 | 0x80000000ul << 32, 0x06 | 0x7fff0000ul << 32};
    unsigned long filter[] = {5, (unsigned long)steps};
    require(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, 2, filter), "jail");
}

static void await_line(void)
{
    char byte;
    printf("%d\n", getpid());
    fflush(stdout);
    require(read(0, &byte, 1) == 1, "stdin");
}

static void count_to(long amount)
{
    for (long number = 0; number < amount; number++)
        outer(number);
}

static int family(char **words, long amount)
{
    await_line();
    count_to(amount);
    if (!strcmp(words[1], "family")) {
        int status;
        if (fork())
            return wait(&status) < 0 || status;
        await_line();
        count_to(amount);
        execl("/proc/self/exe", "probed", "heir", words[2], NULL);
    }
    int (*end)(void *) = dlsym(dlopen("libz.so.1", RTLD_NOW), "inflateEnd");
    await_line();
    for (long number = 0; number < amount; number++)
        end(NULL);
    return 0;
}

int main(int count, char **words)
{
    long amount = atol(words[2]);
    pthread_t thread;
    if (!strcmp(words[1], "count")) {
        count_to(amount);
        return 0;
    }
    if (!strcmp(words[1], "family") || !strcmp(words[1], "heir"))
        return family(words, amount);
    if (!strcmp(words[1], "jailed"))
        jail();
    pthread_create(&thread, NULL, await_end, NULL);
    puts("ready");
    fflush(stdout);
    if (!strcmp(words[1], "slow") || !strcmp(words[1], "surge")) {
        while (!over)
            outer(told ? 0 : usleep(amount));
        return 0;
    }
    if (!strcmp(words[1], "seldom")) {
        for (clock_t due = 0; !over; due = told ? 0 : clock() + amount * CLOCKS_PER_SEC / 1000) {
            while (due && !told && clock() < due)
                for (volatile int spin = 0; spin < 10000; spin++)
                    ;
            outer(0);
        }
        return 0;
    }
    if (!strcmp(words[1], "spawn")) {
        while (!told)
            usleep(1000);
        if (fork())
            return pthread_join(thread, NULL);
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        dprintf(1, "%d\n", getpid());
        work(NULL);
    }
    if (!strcmp(words[1], "populate")) {
        pthread_create(&thread, NULL, populate, (void *)amount);
        amount = 1;
    }
    signal(SIGVTALRM, on_timer);
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL);
    int leave = !strcmp(words[1], "leave"), orphan = leave || !strcmp(words[1], "orphan");
    while (leave && !told)
        usleep(1000);
    for (long i = !orphan; i < amount; i++)
        pthread_create(&thread, NULL, work, &thread);
    if (orphan)
        pthread_exit(NULL);
    work(NULL);
    return 0;
}
