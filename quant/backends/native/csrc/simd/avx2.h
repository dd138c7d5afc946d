// x86 with AVX2, and with the 256-bit VNNI of Alder Lake and later where there is one.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace warmserve {

constexpr int kLanes = 8;
constexpr int kTileVectors = 2;

using Floats = float __attribute__((vector_size(32)));
using Ints = int32_t __attribute__((vector_size(32)));

#ifdef __AVXVNNI__

constexpr char kInstructionSet[] = "avx_vnni";
constexpr int kTileRows = 6;
constexpr int kActivationLimit = 127;
constexpr int kActivationOffset = 128;

inline Ints dot4(Ints sum, Ints activations, Ints weights) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(activations), "x"(weights));
  return sum;
}

#else

constexpr char kInstructionSet[] = "avx2";
constexpr int kTileRows = 6;
// vpmaddubsw adds two products in 16 bits and saturates. With 7-bit activations it cannot.
constexpr int kActivationLimit = 63;
constexpr int kActivationOffset = 64;

inline Ints dot4(Ints sum, Ints activations, Ints weights) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(activations), __m256i(weights));
  const __m256i quads = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  // In assembly, or the compiler regroups the additions and runs out of registers.
  asm("vpaddd %1, %0, %0" : "+x"(sum) : "x"(quads));
  return sum;
}

// The two halves of dot4, for short_sums.h.
#define WARMSERVE_SHORT_SUMS
using Shorts = uint16_t __attribute__((vector_size(32)));

inline Shorts dot2(Shorts sum, Ints activations, Ints weights) {
  const __m256i pairs = _mm256_maddubs_epi16(__m256i(activations), __m256i(weights));
  asm("vpaddw %1, %0, %0" : "+x"(sum) : "x"(pairs));
  return sum;
}

inline Ints widen(Shorts sum, Shorts factor = Shorts{} + 1) {
  return Ints(_mm256_madd_epi16(__m256i(sum), __m256i(factor)));
}

#endif

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

inline Floats load(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store(uint16_t* to, Floats v) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

inline void store_low_bytes(uint8_t* to, Ints v) {
  const __m256i bytes = __m256i(v & 0xff);
  const __m128i words =
      _mm_packus_epi32(_mm256_castsi256_si128(bytes), _mm256_extracti128_si256(bytes, 1));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packus_epi16(words, words));
}

}  // namespace warmserve
