#pragma once

#include <c10/core/Allocator.h>

#include <cstdlib>
#include <mutex>
#include <new>
#include <vector>

#include "huge_pages.h"

namespace warmserve {

// Hands out the last buffer of the same size again. malloc returns large ones to the system, and
// faulting their pages back in costs a matmul up to 40% of its time.
class OutputAllocator final : public c10::Allocator {
 public:
  static OutputAllocator& instance() {
    static auto* allocator = new OutputAllocator;  // Never destroyed: tensors may outlive main().
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    Header* buffer = reuse(bytes);
    if (!buffer) buffer = new (allocate_in_huge_pages(sizeof(Header) + bytes)) Header{bytes};
    const auto release = [](void* header) { instance().keep(static_cast<Header*>(header)); };
    return {buffer + 1, buffer, release, c10::Device(c10::kCPU)};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

 private:
  struct alignas(64) Header {
    size_t bytes;
  };
  // Enough for the buffers of one forward pass. Those of other buckets age out.
  static constexpr size_t kMostBuffers = 12;
  static constexpr size_t kMostBytes = size_t(256) << 20;

  Header* reuse(size_t bytes) {
    std::lock_guard lock(mutex_);
    for (size_t i = idle_.size(); i-- > 0;) {
      if (idle_[i]->bytes == bytes) return remove(i);
    }
    return nullptr;
  }

  void keep(Header* buffer) {
    std::lock_guard lock(mutex_);
    idle_.push_back(buffer);
    idle_bytes_ += buffer->bytes;
    while (idle_.size() > kMostBuffers || idle_bytes_ > kMostBytes) {
      std::free(remove(0));
    }
  }

  Header* remove(size_t i) {
    Header* buffer = idle_[i];
    idle_.erase(idle_.begin() + i);
    idle_bytes_ -= buffer->bytes;
    return buffer;
  }

  std::mutex mutex_;
  std::vector<Header*> idle_;  // Oldest first.
  size_t idle_bytes_ = 0;
};

}  // namespace warmserve
