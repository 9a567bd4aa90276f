/* Processes and threads that come and go. Usage: lifecycle SECONDS WHAT [ARGUMENTS...]
 * With WAIT set in the environment, it first says "ready" and waits for a line. */
#define _GNU_SOURCE
#include "spin.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static double seconds;

static KEPT void *in_thread(void *name)
{
    pthread_setname_np(pthread_self(), name);
    spin(seconds);
    return NULL;
}

static void wait_for_line(void)
{
    puts("ready");
    fflush(stdout);
    getchar();
}

static KEPT void *outlive_main(void *main_thread)
{
    pthread_join((pthread_t)main_thread, NULL);
    wait_for_line();
    spin(seconds);
    exit(0);
}

static KEPT void before_exec(char **command)
{
    spin(seconds);
    execv(command[0], command);
}

/* Kernel time, and sleeps that a sampler must not count. */
static KEPT void *mixed_work(void *unused)
{
    static char buffer[1 << 16];
    FILE *zeros = fopen("/dev/urandom", "r");
    while (thread_seconds() < seconds) {
        spin(0.002);
        for (int i = 0; i < 4; i++)
            fread(buffer, 1, sizeof(buffer), zeros);
        usleep(300);
    }
    return NULL;
}

static double seconds_of(int who)
{
    struct rusage usage;
    getrusage(who, &usage);
    return usage.ru_utime.tv_sec + usage.ru_stime.tv_sec +
           (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) / 1e6;
}

int main(int argc, char **argv)
{
    seconds = seconds_from(argc, argv);
    const char *what = argv[2];
    pthread_t threads[2];
    if (!strcmp(what, "orphan")) {
        pthread_create(threads, NULL, outlive_main, (void *)pthread_self());
        pthread_exit(NULL);
    }
    if (getenv("WAIT"))
        wait_for_line();
    if (!strcmp(what, "exec")) {
        if (!fork())
            before_exec(argv + 3);
        wait(NULL);
    } else if (!strcmp(what, "threads") || !strcmp(what, "mixed")) {
        for (int i = 0; i < 2; i++)
            pthread_create(threads + i, NULL, *what == 't' ? in_thread : mixed_work,
                           i ? "second" : "first");
        for (int i = 0; i < 2; i++)
            pthread_join(threads[i], NULL);
    } else if (!strcmp(what, "brief")) {
        for (int i = atoi(argv[3]); i; i--) {
            pthread_create(threads, NULL, in_thread, "brief");
            pthread_join(threads[0], NULL);
        }
    }
    printf("%f\n", seconds_of(RUSAGE_SELF) + seconds_of(RUSAGE_CHILDREN));
    return 0;
}
