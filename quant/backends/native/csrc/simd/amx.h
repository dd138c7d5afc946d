// The matrix tile of x86 with AMX: Sapphire Rapids and later. All else there is avx512.h.
//
// A panel needs no repacking: 16 of its quads, 16 columns wide, are a tile register as tdpbusd
// takes it. Registers 0 to 3 hold the sums, 4 the activations, and 5 to 7 weights.
#pragma once

#include <immintrin.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../tiles.h"

namespace warmserve {

constexpr int kMatrixRows = 16;

// While one lives, its thread may call `tile`. oneDNN sets the same registers up in its own way.
class MatrixUnit {
 public:
  // Up to kTileRows, memory sets the pace. Linux lends the registers only to a process that asks.
  static bool suits(int rows) {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return permitted && rows > kTileRows;
  }

  MatrixUnit() { _tile_loadconfig(&kConfig); }
  ~MatrixUnit() { _tile_release(); }

  // As int8_tile. It reads kMatrixRows rows and writes as many, however few are wanted.
  [[gnu::noinline]] void tile(const uint8_t* x, int, int depth, const Panel& panel,
                              const uint8_t* weights, Lookahead ahead, Sums* out) const {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (int at = 0; at < depth; at += kRowBytes, weights += kRowBytes * kPanelWidth) {
      UNROLL for (int i = 0; i < kRowBytes / Lookahead::kChannels; ++i) ahead.advance();
      _tile_loadd(4, x + at, depth);
      _tile_loadd(5, weights, kQuadBytes);
      _tile_dpbusd(0, 4, 5);
      _tile_loadd(6, weights + kRowBytes, kQuadBytes);
      _tile_dpbusd(1, 4, 6);
      _tile_loadd(7, weights + 2 * kRowBytes, kQuadBytes);
      _tile_dpbusd(2, 4, 7);
      _tile_loadd(5, weights + 3 * kRowBytes, kQuadBytes);
      _tile_dpbusd(3, 4, 5);
    }
    Ints sums[kMatrixRows][kTileVectors];
    _tile_stored(0, &sums[0][0], sizeof sums[0]);
    _tile_stored(1, &sums[0][1], sizeof sums[0]);
    _tile_stored(2, &sums[0][2], sizeof sums[0]);
    _tile_stored(3, &sums[0][3], sizeof sums[0]);
    finish(panel, sums, out);
  }

 private:
  static constexpr int kRowBytes = 64;

  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  // A constant, because GCC 12 believes that ldtilecfg reads only the first eight bytes.
  static constexpr Config kConfig = {
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
};

}  // namespace warmserve
