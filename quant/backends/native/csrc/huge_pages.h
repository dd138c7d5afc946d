#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <new>

#include "kernels.h"

namespace warmserve {

// Memory for std::free, aligned to a cache line. In small pages, each row of a tile would take a
// TLB entry of its own.
inline void* allocate_in_huge_pages(size_t bytes) {
  constexpr size_t kHugePage = size_t(2) << 20;
  const size_t alignment = bytes >= kHugePage / 4 ? kHugePage : 64;
  const size_t size = round_up(bytes, alignment);
  void* memory = std::aligned_alloc(alignment, size);
  if (!memory) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (alignment == kHugePage) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return memory;
}

}  // namespace warmserve
