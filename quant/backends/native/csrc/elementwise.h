// output = function(inputs...), for float operands of one shape and any strides.
#pragma once

#include <algorithm>

#include "operators.h"
#include "pool.h"
#include "simd.h"

namespace warmserve {

// A place in an operand, with the strides of the dimensions that are yet to be walked.
struct Cursor {
  Cursor at(int64_t index) const { return {data + index * strides[0], strides + 1}; }

  float* data;
  const int64_t* strides;
};

template <typename Function, typename... Cursors>
void walk(std::span<const int64_t> sizes, Function function, Cursor y, Cursors... x) {
  if (sizes.empty()) {
    *y.data = function(*x.data...);
  } else if (sizes.size() == 1 && ((y.strides[0] == 1) && ... && (x.strides[0] == 1))) {
    for (int64_t at = 0; at < sizes[0]; at += kLanes) {
      const int count = std::min<int64_t>(kLanes, sizes[0] - at);
      store(y.data + at, function(load(x.data + at, count)...), count);
    }
  } else {
    for (int64_t i = 0; i < sizes[0]; ++i) walk(sizes.subspan(1), function, y.at(i), x.at(i)...);
  }
}

// `function` takes floats and Floats alike.
template <typename Function, typename... Operands>
void elementwise(const Call& call, Function function, const Operands&... inputs) {
  const auto start = [](const Operand& x) { return Cursor{x.strided<float>(), x.strides}; };
  const std::span<const int64_t> sizes(call.output.sizes, call.output.rank);
  [&](Cursor y, auto... x) {
    if (sizes.size() < 3 || call.output.numel() < kFloatsWorthSharing) {
      return walk(sizes, function, y, x...);
    }
    parallel_for(sizes[0] * sizes[1], call.threads, [&](int task) {
      const int64_t i = task / sizes[1], j = task % sizes[1];
      walk(sizes.subspan(2), function, y.at(i).at(j), x.at(i).at(j)...);
    });
  }(start(call.output), start(inputs)...);
}

}  // namespace warmserve
