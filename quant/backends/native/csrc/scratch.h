#pragma once

#include <cstddef>
#include <vector>

namespace warmserve {

// Working memory that only grows, so that a warm kernel neither allocates nor faults.
class Scratch {
 public:
  // Valid until the next call. The contents are whatever was there.
  template <typename T>
  T* reserve(size_t count) {
    const size_t lines = count * sizeof(T) / sizeof(Line) + 1;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(64) Line {
    unsigned char bytes[64];
  };
  std::vector<Line> lines_;
};

}  // namespace warmserve
