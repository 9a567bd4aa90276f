void goInner(void);

static volatile unsigned long sink;

__attribute__((noinline)) void c_work(void)
{
    for (int i = 0; i < 1000000; i++)
        sink = sink * 3 + 1;
}

void c_outer(void)
{
    c_work();
    goInner();
    sink++;
}
