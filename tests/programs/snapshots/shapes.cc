// Holds C++ objects of known classes, and waits.
#include <cstdio>
#include <memory>
#include <stdexcept>
#include <vector>

namespace geometry
{
struct Shape {
    virtual ~Shape() = default;
};
struct Circle : Shape {
    double radius[8];
};
template <typename T> struct Polygon : Shape {
    T corners[20];
};
struct Label {
    char text[200];
};
} // namespace geometry

std::vector<geometry::Shape *> shapes;
std::vector<std::shared_ptr<geometry::Label>> labels;
std::vector<std::exception *> errors;

int main()
{
    for (int n = 0; n < 3000; n++)
        shapes.push_back(new geometry::Circle);
    for (int n = 0; n < 2000; n++)
        shapes.push_back(new geometry::Polygon<int>);
    for (int n = 0; n < 1000; n++) {
        labels.push_back(std::make_shared<geometry::Label>());
        errors.push_back(new std::runtime_error("full"));
    }
    puts("ready");
    fflush(stdout);
    getchar();
}
