/* echo serve PORT          answers each request after 500 small allocations
 * echo ask N PORT PORT     asks two servers in turn, and prints each pair of latencies in ns
 * echo work                allocates 200 blocks amid some arithmetic, 20 times a second
 */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define BLOCKS 500

static void *volatile blocks[BLOCKS];
static const int on = 1;

static long now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int open_socket(const char *port, int (*join)(int, const struct sockaddr *, socklen_t))
{
    struct sockaddr_in address = {AF_INET, htons(atoi(port)), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
    if (join(fd, (struct sockaddr *)&address, sizeof(address)))
        exit(1);
    return fd;
}

static void serve(const char *port)
{
    int listener = open_socket(port, bind);
    listen(listener, 1);
    for (char byte;;) {
        int client = accept(listener, NULL, NULL);
        while (read(client, &byte, 1) == 1) {
            for (int i = 0; i < BLOCKS; i++)
                blocks[i] = malloc(32 + i % 200);
            for (int i = 0; i < BLOCKS; i++)
                free(blocks[i]);
            write(client, &byte, 1);
        }
        close(client);
    }
}

static void ask(long requests, char **ports)
{
    int servers[2] = {open_socket(ports[0], connect), open_socket(ports[1], connect)};
    long(*took)[2] = calloc(requests, sizeof(*took));
    for (long request = 0; request < requests; request++) {
        for (int turn = 0; turn < 2; turn++) {
            int which = turn ^ (request & 1);
            char byte = 0;
            long start = now();
            write(servers[which], &byte, 1);
            read(servers[which], &byte, 1);
            took[request][which] = now() - start;
            usleep(500);
        }
    }
    for (long request = 0; request < requests; request++)
        printf("%ld %ld\n", took[request][0], took[request][1]);
}

static void work(void)
{
    for (volatile long sum = 0;; usleep(50000)) {
        for (int i = 0; i < 200; i++) {
            blocks[0] = malloc(100);
            for (int j = 0; j < 3000; j++)
                sum += j;
            free(blocks[0]);
        }
    }
}

int main(int count, char **words)
{
    if (!strcmp(words[1], "serve"))
        serve(words[2]);
    else if (!strcmp(words[1], "ask"))
        ask(atol(words[2]), words + 3);
    else
        work();
}
