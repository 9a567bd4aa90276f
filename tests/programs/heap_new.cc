// Uses the forms of new and delete, some of which throw, and keeps a ledger.
#include "heap_ledger.h"
#include <new>

struct Plain {
    long words[5];
};

struct alignas(128) Aligned {
    long words[16];
};

static volatile size_t too_much = 1ull << 62;

extern "C" {
SITE owned by_new()
{
    return allocated(ACCOUNT(), new Plain, sizeof(Plain));
}

SITE owned by_new_array(size_t size)
{
    return allocated(ACCOUNT(), new char[size], size);
}

SITE owned by_nothrow_new()
{
    return allocated(ACCOUNT(), new (std::nothrow) Plain, sizeof(Plain));
}

SITE owned by_aligned_new()
{
    return allocated(ACCOUNT(), new Aligned, sizeof(Aligned));
}

// Each of the twelve forms of delete, after the new that goes with it.
SITE void by_every_form()
{
    const size_t size = 192;
    const std::align_val_t alignment{64};
    auto counted = [account = ACCOUNT()](void *block) {
        return freed(allocated(account, block, size));
    };
#define EVERY_FORM(NEW, DELETE)                                                                    \
    DELETE(counted(NEW(size)));                                                                    \
    DELETE(counted(NEW(size)), size);                                                              \
    DELETE(counted(NEW(size, std::nothrow)), std::nothrow);                                        \
    DELETE(counted(NEW(size, alignment)), alignment);                                              \
    DELETE(counted(NEW(size, alignment)), size, alignment);                                        \
    DELETE(counted(NEW(size, alignment, std::nothrow)), alignment, std::nothrow);
    EVERY_FORM(operator new, operator delete)
    EVERY_FORM(operator new[], operator delete[])
}

SITE bool is_refused()
{
    try {
        static char *volatile kept;
        kept = new char[too_much];
        return !kept;
    } catch (const std::bad_alloc &) {
        return true;
    }
}
}

int main()
{
    pause_at("ready");
    for (int i = 0; i < 1000; i++) {
        owned plain = by_new(), array = by_new_array(i % 100 ? 1 + i : 300000);
        delete static_cast<Plain *>(freed(by_nothrow_new()));
        delete static_cast<Aligned *>(freed(by_aligned_new()));
        delete[] static_cast<char *>(freed(array));
        if (i % 10 == 0)
            by_every_form();
        if (i % 2)
            delete static_cast<Plain *>(freed(plain));
#ifndef WITHOUT_THROWING
        if (i % 100 == 0 && !is_refused())
            abort();
#endif
    }
    print_accounts();
}
