/* Builds and frees trees on two threads for ever, and prints the same checksum for each. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct node {
    struct node *left, *right;
    char *label;
};

static struct node *grow(int depth, unsigned value)
{
    struct node *node = calloc(1, sizeof *node);
    char text[16];

    sprintf(text, "%u", value);
    node->label = realloc(strdup(text), 16 + value % 200);
    if (depth) {
        node->left = grow(depth - 1, 2 * value);
        node->right = grow(depth - 1, 2 * value + 1);
    }
    return node;
}

static unsigned fell(struct node *node)
{
    if (!node)
        return 1;
    unsigned sum = 31 * fell(node->left) + 17 * fell(node->right) + atoi(node->label);

    free(node->label);
    free(node);
    return sum;
}

static void *work(void *unused)
{
    for (;;)
        printf("%u\n", fell(grow(8, 1)));
    return unused;
}

int main(void)
{
    pthread_t other;

    setlinebuf(stdout);
    pthread_create(&other, NULL, work, NULL);
    work(NULL);
}
