// An allocator that no profiler knows, for one thread. It is a library, or part of a program.
// WITH_MALLOC and WITH_NEW say what it defines; its new does not call its malloc.
// WRAPPING takes the memory from the C library, and INDIRECT lets the loader choose its malloc.
// OBSCURE adds a jump into the middle of an instruction, which no disassembler follows.
#include <cstdint>
#include <cstring>
#include <new>
#include <sys/mman.h>

#define APART __attribute__((noipa))

extern "C" void *__libc_memalign(size_t, size_t), __libc_free(void *);

namespace
{
struct Header {
    char *start;
    size_t size;
};

Header *header_of(void *block)
{
    return static_cast<Header *>(block) - 1;
}

APART void *take(size_t size, size_t alignment = sizeof(Header))
{
    if (size >> 30)
        return nullptr;
#ifdef OBSCURE
    __asm__ volatile("jmp 1f + 1; 1: movb $0x90, %%al" ::: "rax");
#endif
#ifdef WRAPPING
    volatile char backtrace[4000];
    backtrace[0] = 0;
    char *start = static_cast<char *>(__libc_memalign(alignment, alignment + size));
    char *block = start + alignment + backtrace[0];
#else
    static char *next;
    if (!next)
        next = static_cast<char *>(mmap(nullptr, 1 << 30, PROT_READ | PROT_WRITE,
                                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    char *start = next + sizeof(Header);
    char *block = start + (-reinterpret_cast<uintptr_t>(start) & (alignment - 1));
    next = block + size;
#endif
    *header_of(block) = {start, size};
    return block;
}

APART void give_back(void *block)
{
#ifdef WRAPPING
    if (block)
        __libc_free(header_of(block)->start);
#endif
}
} // namespace

#ifdef WITH_MALLOC
extern "C" {
#ifdef INDIRECT
static void *chosen(size_t size)
{
    return take(size);
}

static void *other(size_t size)
{
    return take(size, 64);
}

// With INDIRECT=2 the choice is in no instruction of the resolver.
static void *(*volatile stored)(size_t) = chosen;
static volatile bool prefers_other;

static void *(*choose())(size_t)
{
    return prefers_other ? other : INDIRECT == 2 ? stored : chosen;
}

void *malloc(size_t) __attribute__((ifunc("choose")));
#else
APART void *malloc(size_t size)
{
    return take(size);
}
#endif

APART void *aligned_alloc(size_t alignment, size_t size)
{
    return take(size, alignment);
}

APART void *calloc(size_t count, size_t size)
{
    return memset(take(count * size), 0, count * size);
}

APART void *realloc(void *old, size_t size)
{
    void *block = take(size);
    if (old)
        memcpy(block, old, header_of(old)->size < size ? header_of(old)->size : size);
    give_back(old);
    return block;
}

APART void free(void *block)
{
    give_back(block);
}
}
#endif

#ifdef WITH_NEW
// The C++ library builds the other forms on these.
APART void *operator new(size_t size, std::align_val_t alignment)
{
    void *block = take(size, static_cast<size_t>(alignment));
    return block ? block : throw std::bad_alloc();
}

APART void *operator new(size_t size)
{
    void *block = take(size);
    return block ? block : throw std::bad_alloc();
}

APART void operator delete(void *block) noexcept
{
    give_back(block);
}

APART void operator delete(void *block, std::align_val_t) noexcept
{
    give_back(block);
}

APART void operator delete(void *block, size_t) noexcept
{
    operator delete(block);
}
#endif
