/* A Ruby extension that times the collector with the VM's own hooks. GC.pauses lists the times. */
#include <ruby.h>
#include <ruby/debug.h>
#include <time.h>

#define MAX_PAUSES 100000

static long pauses[MAX_PAUSES], count;

static void on_event(VALUE tracepoint, void *begins)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    long ns = now.tv_sec * 1000000000 + now.tv_nsec;
    if (count < MAX_PAUSES && begins)
        pauses[count] = -ns;
    else if (count < MAX_PAUSES)
        pauses[count++] += ns;
}

static VALUE list_pauses(VALUE gc)
{
    VALUE list = rb_ary_new();
    for (long i = 0; i < count; i++)
        rb_ary_push(list, LONG2NUM(pauses[i]));
    return list;
}

void Init_gc_pauses(void)
{
    rb_tracepoint_enable(rb_tracepoint_new(0, RUBY_INTERNAL_EVENT_GC_ENTER, on_event, pauses));
    rb_tracepoint_enable(rb_tracepoint_new(0, RUBY_INTERNAL_EVENT_GC_EXIT, on_event, NULL));
    rb_define_singleton_method(rb_mGC, "pauses", list_pauses, 0);
}
