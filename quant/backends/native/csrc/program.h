// Runs a program: a flat list of operator calls, which program.py writes as 64-bit words.
//
//   program       | arena bytes* | result bytes* | inputs | bytes* of each | instruction ...
//   instruction   | opcode | output | operands | operand ... | constants | float64 ...
//   operand       | buffer | dtype | byte offset* | rank | size* ... | stride* ...
//
// A starred number is two words, a and b, and stands for a + b * rows. So one program serves every
// number of rows, and computes no padding. An absent operand is the one word kNoBuffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace warmserve {

// What an operand lies in. Inputs count up from kFirstInput.
enum Buffer : int64_t { kNoBuffer = -1, kArena, kResult, kFirstInput };

using Bytes = std::span<std::byte>;

// Fills `result`. Throws std::invalid_argument if it or an input is not of the size in `code`.
void run_program(std::span<const int64_t> code, int64_t rows, std::span<const Bytes> inputs,
                 Bytes result, int threads);

}  // namespace warmserve
