// Changes its heap at each line of stdin, or with the argument "busy" all the time. Nothing leaks.
// The long lists `queue` and `server->waiting` change their heads, and `slots` its blocks.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define THREADS 3
#define SLOTS 4000
#define QUEUED 10000
#define PASSING 5

struct job {
    struct job *next;
    char payload[96];
};

struct server {
    long port;
    struct job *volatile waiting;
};

void *volatile slots[THREADS][SLOTS];
struct job *volatile queue;
struct server *server;

static void push(struct job *volatile *list, int count)
{
    for (int n = 0; n < count; n++) {
        struct job *job = calloc(1, sizeof *job);
        job->next = *list;
        *list = job;
    }
}

static void pop(struct job *volatile *list, int count)
{
    for (int n = 0; n < count; n++) {
        struct job *done = *list;
        *list = done->next;
        free(done);
    }
}

static void replace_some(void *volatile *own, unsigned *seed)
{
    for (int n = 0; n < 200; n++) {
        size_t size = 16 + rand_r(seed) % (16 << rand_r(seed) % 10);
        void *volatile *slot = &own[rand_r(seed) % SLOTS];
        free(*slot);
        *slot = memset(malloc(size), n, size);
    }
}

static void *churn(void *own)
{
    for (unsigned seed = (unsigned long)own;; usleep(1000))
        replace_some(own, &seed);
}

static _Noreturn void run(void)
{
    pthread_t thread;
    for (int n = 1; n < THREADS; n++)
        pthread_create(&thread, NULL, churn, (void *)slots[n]);
    for (unsigned seed = 0;;) {
        int count = rand_r(&seed) % 40;
        push(&queue, count);
        push(&server->waiting, count);
        replace_some(slots[0], &seed);
        usleep(1000);
        pop(&queue, count);
        pop(&server->waiting, count);
    }
}

// A block of `slots` is freed, and a new node near the list's head takes its address.
static void reuse(struct job *volatile *list)
{
    struct job *job = slots[0][0];
    slots[0][0] = NULL;
    job->next = *list;
    *list = job;
    push(list, PASSING);
}

static void step(const char *name)
{
    static unsigned seed;
    if (!strcmp(name, "pop\n"))
        pop(&queue, PASSING);
    else if (!strcmp(name, "reuse in queue\n"))
        reuse(&queue);
    else if (!strcmp(name, "reuse in server\n"))
        reuse(&server->waiting);
    else if (!strcmp(name, "replace\n"))
        replace_some(slots[1], &seed);
    else if (!strcmp(name, "point inside\n"))
        *(char **)slots[0][1] = (char *)queue->next->next->next + 21;
}

int main(int argc, char **argv)
{
    server = calloc(1, sizeof *server);
    push(&queue, QUEUED);
    push(&server->waiting, QUEUED);
    slots[0][0] = calloc(1, sizeof(struct job));
    slots[0][1] = calloc(1, 200);
    char line[32] = "";
    do {
        step(line);
        puts("done");
        fflush(stdout);
        if (argc > 1 && !strcmp(argv[1], "busy"))
            run();
    } while (fgets(line, sizeof line, stdin));
}
