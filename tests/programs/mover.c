/* Moves its own code to other pages, as servers do to get huge pages, and then allocates.
 *
 * usage: mover WHEN SECONDS
 *   WHEN is now, never, late (after its start-up), forked (late, in a worker) or again (now, and
 *   after it has exec'ed itself). It works until it has used SECONDS of CPU time.
 *
 * -DREMAP, -DCOPY_BACK or -DMEMFD chooses the technique, and -DALTERED changes the copy.
 * -DRAW makes the system calls itself, -DGENERIC through syscall(), and -DHIDDEN with arguments
 * that no disassembler can know. -DPADDING=BYTES sets the size of the code. -DLIBRARY makes a
 * library that moves the executable's code when it is loaded.
 */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define PAGE 4096ul
#define KEEP __attribute__((noinline, used))
#define TEXT(x) #x
#define STRING(x) TEXT(x)
#ifndef PADDING
#define PADDING 0x200000
#endif

#if defined(RAW) || defined(HIDDEN)
static inline __attribute__((always_inline)) long enter(long number, long a, long b, long c, long d,
                                                        long e)
{
    register long r10 asm("r10") = d, r8 asm("r8") = e, r9 asm("r9") = 0;
    asm volatile("syscall"
                 : "+a"(number)
                 : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                 : "rcx", "r11", "memory");
    return number;
}
#else
#define enter(number, a, b, c, d, e) syscall(number, a, b, c, d, e, 0l)
#endif

#ifdef HIDDEN
static volatile long nothing;
#define CALL(name, a, b, c, d, e) enter(SYS_##name + nothing, (long)(a), b, c, d, (long)(e))
#elif defined(RAW) || defined(GENERIC)
#define CALL(name, a, b, c, d, e) enter(SYS_##name, (long)(a), b, c, d, (long)(e))
#else
#define CALL(name, ...) call_##name(__VA_ARGS__)
#define call_mmap(a, b, c, d, e) mmap(a, b, c, d, e, 0)
#define call_mremap(a, b, c, d, e) mremap(a, b, c, d, e)
#define call_mprotect(a, b, c, d, e) mprotect(a, b, c)
#endif

/* Its section lies after .text, so it can run while that is away. */
__attribute__((section("stub"), aligned(PAGE))) KEEP static void move(char *code, size_t size)
{
    char *copy = (char *)CALL(mmap, 0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1);
    memcpy(copy, code, size);
#ifdef ALTERED
    for (size_t at = 0; at + 8 <= size; at += 8)
        if (*(long *)(copy + at) == (long)0xcccccccccccccccc)
            memset(copy + at, 0x90, 8);
#endif
#ifdef COPY_BACK
    CALL(mmap, code, size, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON | MAP_FIXED,
         -1);
    for (size_t at = 0; at < size; at++)
        ((volatile char *)code)[at] = copy[at];
    CALL(mprotect, code, size, PROT_READ | PROT_EXEC, 0, 0);
#elif defined(MEMFD)
    int file = memfd_create("code", 0);
    if (write(file, copy, size) != (ssize_t)size)
        abort();
    CALL(mmap, code, size, PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED, file);
#else
    CALL(mprotect, copy, size, PROT_READ | PROT_EXEC, 0, 0);
    CALL(mremap, copy, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, code);
#endif
}

/* The executable's code, up to `limit`. */
static int move_executable(struct dl_phdr_info *object, size_t unused, void *limit)
{
    for (const Elf64_Phdr *s = object->dlpi_phdr; s < object->dlpi_phdr + object->dlpi_phnum; s++) {
        if (s->p_type == PT_LOAD && s->p_flags & PF_X) {
            size_t start = (object->dlpi_addr + s->p_vaddr) & -PAGE;
            size_t end = (object->dlpi_addr + s->p_vaddr + s->p_filesz + PAGE - 1) & -PAGE;
            move((char *)start, (limit ? (size_t)limit : end) - start);
        }
    }
    return 1;
}

#ifdef LIBRARY
__attribute__((constructor)) static void on_load(void)
{
    dl_iterate_phdr(move_executable, NULL);
}
#else
asm(".text\n.skip " STRING(PADDING) ", 0xcc");

#ifndef SYSTEM_MALLOC
static _Alignas(16) char arena[1 << 20];
static size_t used;

KEEP void *malloc(size_t size)
{
    used = (used + size + 16 > sizeof(arena) ? sizeof(arena) / 2 : used) + ((size + 15) & -16);
    return arena + used - ((size + 15) & -16);
}

KEEP void free(void *block)
{
    asm volatile("" : : "r"(block));
}

KEEP void *calloc(size_t count, size_t size)
{
    return memset(malloc(count * size), 0, count * size);
}

KEEP void *realloc(void *block, size_t size)
{
    return block ? memmove(malloc(size), block, size) : malloc(size);
}
#endif

static volatile unsigned long sink;
static void *volatile block;

KEEP void grind(void)
{
    for (long step = 0; step < 1000000; step++)
        sink += step;
}

KEEP void plan(void)
{
    block = malloc(1000);
    grind();
    free(block);
}

__attribute__((section("stub"))) KEEP void stay(void)
{
    sink++;
}

static void work_until(double seconds)
{
    while (clock() < seconds * CLOCKS_PER_SEC) {
        plan();
        stay();
    }
}

int main(int argc, char **argv)
{
    const char *when = argv[1];
    double seconds = atof(argv[2]);
    int status;

    if (!strcmp(when, "late") || !strcmp(when, "forked")) {
        work_until(1.1);
        sleep(2);
    }
    if (!strcmp(when, "forked") && fork())
        return wait(&status) < 0 || status;
    if (strcmp(when, "never"))
        dl_iterate_phdr(move_executable, (void *)((size_t)&move & -PAGE));
    puts("ready");
    fflush(stdout);
    work_until(seconds);
    if (!strcmp(when, "again"))
        execl("/proc/self/exe", argv[0], "now", "0", NULL);
    plan();
    puts("done");
    return 0;
}
#endif
