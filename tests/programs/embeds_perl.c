/* Makes an interpreter on the first thread, and runs it on another while the first spins in C. */
#include <EXTERN.h>
#include <perl.h>
#include <pthread.h>

static PerlInterpreter *my_perl;
static volatile int finished;

__attribute__((noinline)) static void *serve(void *unused)
{
    PERL_SET_CONTEXT(my_perl);
    char *none[] = {NULL};
    call_argv("Site::handle", G_DISCARD, none);
    finished = 1;
    return NULL;
}

__attribute__((noinline)) static void spin_in_c(void)
{
    while (!finished)
        ;
}

int main(int argc, char **argv, char **environment)
{
    PERL_SYS_INIT3(&argc, &argv, &environment);
    my_perl = perl_alloc();
    perl_construct(my_perl);
    perl_parse(my_perl, NULL, argc, argv, NULL);
    perl_run(my_perl);
    pthread_t thread;
    pthread_create(&thread, NULL, serve, NULL);
    spin_in_c();
    pthread_join(thread, NULL);
    perl_destruct(my_perl);
    perl_free(my_perl);
    PERL_SYS_TERM();
}
