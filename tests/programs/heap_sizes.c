/* Takes pairs of a size and a count. Each pair gets a function of its own, which keeps a quarter of
 * its blocks. The others are freed by `free` or, in turn, by a `realloc` to size 0. */
#include "heap_ledger.h"

#define SITES(each) each(0) each(1) each(2) each(3) each(4) each(5) each(6) each(7)
#define DEFINE(n)                                                                                  \
    SITE struct owned site_##n(size_t size)                                                        \
    {                                                                                              \
        return allocated(ACCOUNT(), malloc(size), size);                                           \
    }
#define NAME(n) site_##n,

SITES(DEFINE)
static struct owned (*const sites[])(size_t) = {SITES(NAME)};

int main(int argc, char **argv)
{
    pause_at("ready");
    for (int site = 0; 2 * site + 2 < argc; site++) {
        size_t size = atol(argv[2 * site + 1]);
        for (long left = atol(argv[2 * site + 2]); left; left--) {
            struct owned block = sites[site](size);
            if (left % 2)
                free(freed(block));
            else if (left % 4 && realloc(freed(block), 0))
                abort();
        }
    }
    print_accounts();
}
