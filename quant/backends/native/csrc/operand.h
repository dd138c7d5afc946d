// A tensor as the operators see it. Free of torch, so that a program makes one for nothing.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

namespace warmserve {

constexpr int kMaxRank = 6;

// In the order of DTYPES, in program.py.
enum class Dtype : int64_t { kFloat32, kInt32, kUint8 };

template <typename T>
constexpr Dtype kDtypeOf = std::is_same_v<T, float>     ? Dtype::kFloat32
                           : std::is_same_v<T, int32_t> ? Dtype::kInt32
                                                        : Dtype::kUint8;

inline std::string text_of(const char* text) { return text; }
inline std::string text_of(int64_t number) { return std::to_string(number); }

// Throws the message that `pieces` spell, unless the condition holds.
template <typename Error = std::invalid_argument, typename... Pieces>
void require(bool condition, Pieces... pieces) {
  if (!condition) [[unlikely]] {
    throw Error((text_of(pieces) + ...));
  }
}

struct Operand {
  static constexpr int kAbsent = -1;  // The rank of an optional operand that was not given.

  explicit operator bool() const { return rank != kAbsent; }

  // A negative `dim` counts from the last.
  int64_t size(int dim) const {
    require(-rank <= dim && dim < rank, "an operand of ", rank, " dimensions has too few");
    return sizes[dim < 0 ? dim + rank : dim];
  }

  int64_t numel() const {
    int64_t count = 1;
    for (int dim = 0; dim < rank; ++dim) count *= sizes[dim];
    return count;
  }

  bool is_contiguous() const {
    int64_t stride = 1;
    for (int dim = rank - 1; dim >= 0; stride *= sizes[dim--]) {
      if (sizes[dim] != 1 && strides[dim] != stride) return numel() == 0;
    }
    return true;
  }

  // The first element, wherever the others lie.
  template <typename T>
  T* strided() const {
    require(dtype == kDtypeOf<T>, "an operand has the wrong dtype");
    return static_cast<T*>(data);
  }

  // The elements in order, or null if it is absent.
  template <typename T>
  T* dense() const {
    if (!*this) return nullptr;
    require(is_contiguous(), "this operator takes contiguous tensors");
    return strided<T>();
  }

  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int rank = kAbsent;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank];  // In elements.
};

}  // namespace warmserve
