extern volatile long counter;

static inline __attribute__((always_inline)) long innermost(long n)
{
    counter += n;
    return counter * 3;
}

static inline __attribute__((always_inline)) long middle(long n)
{
    counter ^= n;
    return innermost(n + 1) + counter;
}
