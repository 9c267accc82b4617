// bfloat16 weights in three quarters of their bytes, with nothing lost.
//
// A weight's high byte is its sign and most of its exponent, and sixteen values of it cover all but
// one weight in several thousand. So a panel lists its commonest sixteen, and a weight keeps its low
// byte and four bits that pick from the list. Each of the other weights has a patch.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "thread_pool.h"

namespace lockstep {

constexpr int kLineBytes = 64;

// A compact panel is this and then its blocks.
struct alignas(kLineBytes) CompactHeader {
  uint8_t high_bytes[16];
  int64_t first_patch;
};

// Four plain lines of 32 weights, as two halves of two lines each. Every sixteen places of a half
// hold eight weights of its first line and then eight of its second, as a processor unpacks them.
struct CompactBlock {
  static constexpr int kPlainLines = 4;

  uint8_t low_bytes[2][kLineBytes];
  uint8_t picks[kLineBytes];  // the first half's in the low four bits
};

// A panel's patches are in order, and end with one that no block has.
struct Patch {
  static constexpr uint16_t kNoBlock = UINT16_MAX;

  uint16_t block;
  uint8_t place;  // 64 * half + its place there
  uint8_t high_byte;
};

constexpr int64_t compact_panel_bytes(int64_t blocks) { return sizeof(CompactHeader) + blocks * sizeof(CompactBlock); }

// Writes the compact form of `panels` plain panels. Gives up if there would be too many patches to gain by it.
std::optional<std::vector<Patch>> compact(ThreadPool&, const uint16_t* plain, int64_t panels, int64_t blocks, void* out);

}  // namespace lockstep
