// Enough of the standard library for deep inlining, and for dwz to find shared entries.
#include <algorithm>
#include <map>
#include <vector>

namespace shop
{
struct Basket {
    std::map<int, int> items;
    __attribute__((noinline)) void add(int item)
    {
        items[item]++;
    }
};

template <typename T> __attribute__((noinline)) T largest(std::vector<T> values)
{
    std::sort(values.begin(), values.end(), [](T a, T b) { return a > b; });
    return values[0];
}
} // namespace shop

int main(int argc, char **)
{
    shop::Basket basket;
    basket.add(argc);
    return shop::largest<int>({argc, 2, 3});
}
