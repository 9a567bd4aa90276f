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
        if (i % 2)
            delete static_cast<Plain *>(freed(plain));
#ifndef WITHOUT_THROWING
        if (i % 100 == 0 && !is_refused())
            abort();
#endif
    }
    print_accounts();
}
