// The operators: each kernel with its arguments checked. Torch calls them one at a time through
// binding.cpp, and a program calls them in turn.
#pragma once

#include <span>

#include "operand.h"

namespace warmserve {

constexpr int kMaxArguments = 8;  // Of each kind.

struct Call {
  Operand output;
  Operand inputs[kMaxArguments];    // The tensors among the arguments, in order,
  double constants[kMaxArguments];  // and the numbers.
  int threads;
};

struct Operator {
  const char* name;
  // In torch's notation. Null for one that only programs use, as torch has its own.
  const char* arguments;
  void (*run)(const Call& call);
  Dtype output = Dtype::kFloat32;
};

// An operator's index here is its opcode.
std::span<const Operator> operators();

}  // namespace warmserve
