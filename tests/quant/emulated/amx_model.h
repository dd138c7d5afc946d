// AMX's instructions in software, as Intel's manual describes them, for a CPU with AVX-512 alone.
// It is included before each source file. Misuse that would fault on hardware aborts here.
#pragma once

#include <immintrin.h>
#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx_model {

struct Config {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

inline thread_local Config config;
inline thread_local uint8_t tiles[8][16][64];

inline int rows_of(int tile) {
  if (config.palette != 1 || config.rows[tile] == 0) std::abort();
  return config.rows[tile];
}

inline void zero(int tile) { std::memset(tiles[tile], 0, rows_of(tile) * 64); }

inline void load(int tile, const void* base, long stride) {
  for (int r = 0; r < rows_of(tile); ++r) {
    std::memcpy(tiles[tile][r], static_cast<const char*>(base) + r * stride,
                config.row_bytes[tile]);
  }
}

inline void store(int tile, void* base, long stride) {
  for (int r = 0; r < rows_of(tile); ++r) {
    std::memcpy(static_cast<char*>(base) + r * stride, tiles[tile][r], config.row_bytes[tile]);
  }
}

inline void dpbusd(int c, int a, int b) {
  if (rows_of(c) != rows_of(a) || config.row_bytes[a] != 4 * rows_of(b)) std::abort();
  for (int m = 0; m < rows_of(c); ++m) {
    int32_t sums[16];
    std::memcpy(sums, tiles[c][m], sizeof sums);
    for (int n = 0; n < config.row_bytes[c] / 4; ++n) {
      for (int k = 0; k < config.row_bytes[a]; ++k) {
        sums[n] += tiles[a][m][k] * int8_t(tiles[b][k / 4][4 * n + k % 4]);
      }
    }
    std::memcpy(tiles[c][m], sums, sizeof sums);
  }
}

}  // namespace amx_model

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbusd
#define _tile_loadconfig(from) std::memcpy(&amx_model::config, from, sizeof amx_model::config)
#define _tile_release() (amx_model::config = {})
#define _tile_zero amx_model::zero
#define _tile_loadd amx_model::load
#define _tile_stored amx_model::store
#define _tile_dpbusd amx_model::dpbusd
// The request for the tile registers, which Linux refuses on this CPU.
#define syscall(...) (std::getenv("REFUSE_AMX") ? -1 : 0)
