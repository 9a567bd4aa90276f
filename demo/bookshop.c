/* The program that `ebpfprof demo` profiles: a shop that serves made-up requests until it is
 * stopped. It wastes time in a few different ways, and check_session leaks. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <time.h>

#define KEEP_FRAME __attribute__((noinline))

enum {
    BOOKS = 4000,
    PAGE_ROWS = 400,
    PAGE_BYTES = 64 * 1024,
    SESSION_BYTES = 512,
    SESSIONS_PER_SECOND = 200,
    LEAK_LIMIT_BYTES = 128 << 20,
};

struct book {
    char title[32];
    unsigned cents;
    unsigned score;
};

struct session {
    uint64_t token;
    char user[SESSION_BYTES - sizeof(uint64_t)];
};

static struct book catalog[BOOKS];
/* Results go here, so that the compiler keeps the work. */
static volatile uint64_t sink;
static struct session *volatile current_session;

KEEP_FRAME void *xmalloc(size_t size)
{
    void *block = malloc(size);
    if (!block)
        abort();
    return block;
}

static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
    return value ^ value >> 29;
}

KEEP_FRAME void load_catalog(void)
{
    for (unsigned i = 0; i < BOOKS; i++) {
        snprintf(catalog[i].title, sizeof catalog[i].title, "Volume %u", (unsigned)mix(i + 1));
        catalog[i].cents = 500 + mix(i + 1) % 4000;
    }
}

KEEP_FRAME uint64_t hash_password(void)
{
    uint64_t salt[4096], hash = 0;
    if (getrandom(salt, sizeof salt, 0) != sizeof salt)
        abort();
    for (unsigned round = 0; round < 200000; round++)
        hash = mix(hash + salt[round % 4096]);
    return hash;
}

/* The leak: no session is ever freed. It is paced by the clock, and stops at a limit. */
KEEP_FRAME void check_session(double uptime)
{
    static size_t sessions;
    uint64_t token = hash_password();
    while (sessions < uptime * SESSIONS_PER_SECOND && sessions < LEAK_LIMIT_BYTES / SESSION_BYTES) {
        struct session *session = xmalloc(sizeof *session);
        session->token = mix(token + sessions);
        snprintf(session->user, sizeof session->user, "reader-%zu", sessions++);
        current_session = session;
    }
    sink = token;
}

KEEP_FRAME unsigned edit_distance(const char *query, const char *title)
{
    unsigned row[sizeof catalog[0].title], length = strlen(title);
    for (unsigned j = 0; j <= length; j++)
        row[j] = j;
    for (; *query; query++) {
        unsigned diagonal = row[0]++;
        for (unsigned j = 1; j <= length; j++) {
            unsigned replace = diagonal + (*query != title[j - 1]);
            unsigned skip = (row[j] < row[j - 1] ? row[j] : row[j - 1]) + 1;
            diagonal = row[j];
            row[j] = replace < skip ? replace : skip;
        }
    }
    return row[length];
}

static int compare_books(const void *left, const void *right)
{
    const struct book *a = left, *b = right;
    return a->score != b->score ? (int)a->score - (int)b->score : strcmp(a->title, b->title);
}

KEEP_FRAME void rank_results(void)
{
    qsort(catalog, BOOKS, sizeof *catalog, compare_books);
}

KEEP_FRAME void search_catalog(uint64_t request)
{
    char query[32];
    snprintf(query, sizeof query, "Volume %u", (unsigned)mix(request));
    for (unsigned i = 0; i < BOOKS; i++)
        catalog[i].score = edit_distance(query, catalog[i].title);
    rank_results();
}

KEEP_FRAME void render_page(void)
{
    char *page = xmalloc(PAGE_BYTES);
    size_t used = 0;
    for (unsigned i = 0; i < PAGE_ROWS; i++)
        used += snprintf(page + used, PAGE_BYTES - used, "<li>%s: %.2f</li>\n", catalog[i].title,
                         catalog[i].cents / 100.0);
    sink = page[used / 2];
    free(page);
}

KEEP_FRAME void handle_request(uint64_t request, double uptime)
{
    check_session(uptime);
    search_catalog(request);
    render_page();
}

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The argument, if any, is how many seconds to run. */
int main(int argc, char **argv)
{
    /* Never be left spinning by a profiler that was killed. */
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    double start = seconds(), limit = argc > 1 ? atof(argv[1]) : 0;
    load_catalog();
    for (uint64_t request = 1; !limit || seconds() - start < limit; request++)
        handle_request(request, seconds() - start);
    return 0;
}
