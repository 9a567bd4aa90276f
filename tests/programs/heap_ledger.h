/* A program's own account of its allocations, and its dialogue with the test. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SITE __attribute__((noinline, noipa))

/* A block that remembers who allocated it. */
struct owned {
    void *block;
    size_t size;
    struct account *account;
};

struct account {
    const char *function;
    uint64_t allocs, bytes, frees, freed_bytes;
};

static struct account accounts[64];
static int account_count;

#define ACCOUNT()                                                                                  \
    ({                                                                                             \
        static __thread struct account *own_;                                                      \
        if (!own_)                                                                                 \
            own_ = open_account(__func__);                                                         \
        own_;                                                                                      \
    })

static inline struct account *open_account(const char *function)
{
    static char lock;
    while (__atomic_test_and_set(&lock, __ATOMIC_ACQUIRE))
        usleep(1);
    int i = 0;
    while (i < account_count && accounts[i].function != function)
        i++;
    accounts[i].function = function;
    account_count += i == account_count;
    __atomic_clear(&lock, __ATOMIC_RELEASE);
    return &accounts[i];
}

static inline struct owned allocated(struct account *account, void *block, size_t size)
{
    if (!block)
        abort();
    __atomic_add_fetch(&account->allocs, 1, __ATOMIC_RELAXED);
    __atomic_add_fetch(&account->bytes, size, __ATOMIC_RELAXED);
    return (struct owned){block, size, account};
}

static inline void *freed(struct owned owned)
{
    if (owned.block) {
        __atomic_add_fetch(&owned.account->frees, 1, __ATOMIC_RELAXED);
        __atomic_add_fetch(&owned.account->freed_bytes, owned.size, __ATOMIC_RELAXED);
    }
    return owned.block;
}

/* Says a word, and waits for a line. Without stdio's buffers, which would be allocated. */
static inline void pause_at(const char *word)
{
    char line[64], byte = 0;
    if (write(1, line, snprintf(line, sizeof line, "%s\n", word)) < 0)
        _exit(1);
    while (byte != '\n') {
        if (read(0, &byte, 1) != 1)
            _exit(0);
    }
}

static inline void print_accounts(void)
{
    for (struct account *a = accounts; a < accounts + account_count; a++) {
        char line[256];
        int length = snprintf(line, sizeof line, "%s %lu %lu %lu %lu\n", a->function, a->allocs,
                              a->bytes, a->frees, a->freed_bytes);
        if (write(1, line, length) < 0)
            _exit(1);
    }
    pause_at("done");
}
