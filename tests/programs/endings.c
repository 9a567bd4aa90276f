/* Has a child end in each way, one after the other, and prints the way and the child's PID. */
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void *exit_from_thread(void *unused)
{
    exit(5);
}

static void end(const char *way)
{
    pthread_t thread;
    if (!strcmp(way, "thread")) {
        pthread_create(&thread, NULL, exit_from_thread, NULL);
        syscall(SYS_exit, 1);
    }
    if (!strcmp(way, "bare"))
        syscall(SYS_exit, 6);
    if (!strcmp(way, "abort"))
        abort();
    if (!strcmp(way, "kill"))
        raise(SIGKILL);
    exit(0);
}

int main(int count, char **ways)
{
    getchar();
    for (int i = 1; i < count; i++) {
        pid_t child = fork();
        if (!child) {
            prctl(PR_SET_DUMPABLE, 0);
            end(ways[i]);
        }
        waitpid(child, NULL, 0);
        dprintf(1, "%s %d\n", ways[i], child);
    }
    return 7;
}
