// Calls functions of known number and length from several threads, and prints its own account:
// for each function, its calls, the sums of their nanoseconds as the callee and as the caller saw
// them, and the longest of the latter.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <pthread.h>
#include <string>
#include <thread>
#include <ucontext.h>
#include <vector>

#define KEPT __attribute__((noipa))

static long now()
{
    return std::chrono::steady_clock::now().time_since_epoch().count();
}

static thread_local long waited;

KEPT static void wait_for(long nanoseconds)
{
    for (long start = now(); (waited = now() - start) < nanoseconds;)
        ;
}

static thread_local ucontext_t outside, inside;
static void (*volatile unknown)(long) = wait_for;

namespace job
{
KEPT int plain(int number)
{
    wait_for(number == 7 ? 40'000'000 : 1'000'000);
    return number + 1;
}

KEPT void tail_call()
{
    wait_for(2'000'000);
}

KEPT void blind_tail_call()
{
    unknown(1000);
}

KEPT void allocating()
{
    void *volatile first = malloc(1000), *volatile second = malloc(234);
    free(first);
    free(second);
}

KEPT int recursive(int depth)
{
    volatile int result = depth ? recursive(depth - 1) : 0;
    return result + 1;
}

KEPT int throwing(int number)
{
    if (number % 2)
        throw number;
    return number;
}

KEPT int switching()
{
    return swapcontext(&inside, &outside) + 1;
}
} // namespace job

static void (*volatile unknown_job)() = job::blind_tail_call;

struct Account {
    long calls, inner, outer, longest;
};
static std::map<std::string, Account> accounts;
static std::mutex lock;

template <class Call> static void account(const char *name, Call call)
{
    long start = now();
    call();
    long time = now() - start;
    std::lock_guard<std::mutex> held(lock);
    Account &own = accounts[name];
    own = {own.calls + 1, own.inner + waited, own.outer + time, std::max(own.longest, time)};
}

static void work(int rounds)
{
    pthread_setname_np(pthread_self(), ("rounds" + std::to_string(rounds)).c_str());
    std::vector<char> stack(1 << 16);
    getcontext(&inside);
    inside.uc_stack = {stack.data(), 0, stack.size()};
    makecontext(
        &inside,
        [] {
            while (job::switching())
                ;
        },
        0);
    int caught = 0;
    for (int number = 0; number < rounds; number++) {
        account("plain", [=] { job::plain(number); });
        account("tail_call", job::tail_call);
        unknown_job();
        job::allocating();
        job::recursive(3);
        swapcontext(&outside, &inside);
        try {
            job::throwing(number);
        } catch (int) {
            caught++;
        }
    }
    if (caught != rounds / 2)
        abort();
}

int main()
{
    for (int rounds : {20, 40, 60})
        std::thread(work, rounds).join();
    for (auto &[name, own] : accounts)
        printf("%s %ld %ld %ld %ld\n", name.c_str(), own.calls, own.inner, own.outer, own.longest);
}
