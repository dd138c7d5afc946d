// The native kernels as a program without torch, so that an emulator can run them.
//
//   driver target | linear ARGUMENT... | dense ARGUMENT... | paged ARGUMENT...
//
// The arguments are those of kernels.h, in its order. An array is a file, which is mapped and so
// can be written, or "-" for none.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "kernels.h"

namespace {

constexpr int kThreads = 2;

// Converts to whatever the kernel takes.
struct Argument {
  const char* text;

  operator int() const { return std::atoi(text); }
  operator float() const { return std::strtof(text, nullptr); }

  template <typename T>
  operator T*() const {
    if (std::string_view(text) == "-") return nullptr;
    const int file = open(text, O_RDWR);
    void* bytes =
        mmap(nullptr, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (bytes == MAP_FAILED) {
      std::perror(text);
      std::exit(1);
    }
    return static_cast<T*>(bytes);
  }
};

}  // namespace

int main(int, char** argv) {
  using namespace warmserve;
  const std::string_view command = argv[1];
  const auto at = [&](int index) { return Argument{argv[2 + index]}; };
  if (command == "target") {
    const Target built = target();
    std::printf("%s %d %d %d %d %d\n", built.name, built.panel_width, built.activation_limit,
                built.activation_offset, built.stripes, built.activation_steps);
  } else if (command == "linear") {
    const Layer* layer = at(0);
    linear(*layer, at(1), at(2), at(3), int(at(4)), kThreads);
  } else if (command == "dense") {
    attend(DenseAttention{at(0), at(1), at(2), at(3), at(4), at(5), at(6)}, kThreads);
  } else if (command == "paged") {
    attend(PagedAttention{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), at(9),
                          at(10), at(11), at(12), at(13), at(14), at(15), at(16)},
           kThreads);
  } else {
    return 2;
  }
}
