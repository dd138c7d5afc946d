// The kernels between matmuls, which take each row once.
#include <algorithm>
#include <vector>

#include "activations.h"
#include "kernels.h"
#include "pool.h"
#include "prologue.h"

namespace warmserve {

void normalize(Norm norm, const float* x, const float* weight, const float* bias, float eps,
               int width, int64_t rows, float* y, int threads) {
  parallel_for(rows, rows * width < kFloatsWorthSharing ? 1 : threads, [=](int64_t row) {
    normalize_row(norm, x + row * width, weight, bias, eps, width, y + row * width);
  });
}

void soft_cap(const float* x, float cap, int64_t count, float* y, int threads) {
  parallel_for(ceil_div(count, kFloatsWorthSharing), threads, [=](int64_t task) {
    const int64_t first = task * kFloatsWorthSharing;
    const int size = std::min<int64_t>(kFloatsWorthSharing, count - first);
    for (int at = 0; at < size; at += kLanes) {
      store(y + first + at, soft_capped(load(x + first + at, size - at), cap), size - at);
    }
  });
}

void mean_of_rows(const float* x, int rows, int width, float* y) {
  std::vector<double> sums(width);
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < width; ++i) sums[i] += x[row * width + i];
  }
  for (int i = 0; i < width; ++i) y[i] = float(sums[i]) / rows;
}

}  // namespace warmserve
