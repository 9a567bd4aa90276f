/* A native frame between two interpreted ones. */
int call_back(int (*function)(void))
{
    volatile int result = function();
    return result;
}
