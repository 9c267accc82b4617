#include "compact.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace lockstep {
namespace {

constexpr int kLineWeights = kLineBytes / 2, kBlockWeights = CompactBlock::kPlainLines * kLineWeights;
constexpr int kWeightsForOnePatch = 256;  // any closer, and mispredicted branches cost what was saved
constexpr uint8_t kUnlisted = 16;

// Returns how many weights the list leaves out.
int64_t list_high_bytes(const uint16_t* weights, int64_t count, uint8_t (&listed)[16]) {
  std::array<int32_t, 256> counts{};
  for (int64_t i = 0; i < count; ++i) ++counts[weights[i] >> 8];
  std::array<uint8_t, 256> bytes;
  std::iota(bytes.begin(), bytes.end(), 0);
  std::partial_sort_copy(bytes.begin(), bytes.end(), std::begin(listed), std::end(listed),
                         [&](uint8_t a, uint8_t b) { return counts[a] > counts[b]; });
  for (const uint8_t byte : listed) count -= counts[byte];
  return count;
}

void write_blocks(const uint16_t* weights, int64_t count, const CompactHeader& header, CompactBlock* blocks, Patch* patch) {
  std::array<uint8_t, 256> pick_for;
  pick_for.fill(kUnlisted);
  for (int pick = 0; pick < 16; ++pick) pick_for[header.high_bytes[pick]] = pick;

  for (uint16_t number = 0; number < count; ++number, weights += kBlockWeights) {
    CompactBlock block{};
    for (int half = 0; half < 2; ++half) {
      for (int start = 0; start < kLineBytes; start += 8) {
        const uint16_t* eight = weights + (2 * half + start / 8 % 2) * kLineWeights + start / 16 * 8;
        for (int i = 0; i < 8; ++i) {
          const uint8_t high_byte = eight[i] >> 8, pick = pick_for[high_byte];
          block.low_bytes[half][start + i] = eight[i];
          block.picks[start + i] |= pick % 16 << 4 * half;
          if (pick == kUnlisted) *patch++ = {number, static_cast<uint8_t>(half * kLineBytes + start + i), high_byte};
        }
      }
    }
    blocks[number] = block;
  }
  *patch = {Patch::kNoBlock, 0, 0};
}

}  // namespace

std::optional<std::vector<Patch>> compact(ThreadPool& pool, const uint16_t* plain, int64_t panels, int64_t blocks, void* out) {
  if (blocks > Patch::kNoBlock) return std::nullopt;
  const int64_t panel_weights = blocks * kBlockWeights;
  const auto header = [&](int64_t panel) {
    return reinterpret_cast<CompactHeader*>(static_cast<char*>(out) + panel * compact_panel_bytes(blocks));
  };

  std::vector<int64_t> unlisted(panels);
  pool.for_each(panels, [&](int64_t panel) {
    unlisted[panel] = list_high_bytes(plain + panel * panel_weights, panel_weights, header(panel)->high_bytes);
  });
  int64_t count = 0;
  for (int64_t panel = 0; panel < panels; ++panel) {
    header(panel)->first_patch = count;
    count += unlisted[panel] + 1;
  }
  if ((count - panels) * kWeightsForOnePatch > panels * panel_weights) return std::nullopt;

  std::vector<Patch> patches(count);
  pool.for_each(panels, [&](int64_t panel) {
    write_blocks(plain + panel * panel_weights, blocks, *header(panel), reinterpret_cast<CompactBlock*>(header(panel) + 1),
                 &patches[header(panel)->first_patch]);
  });
  return patches;
}

}  // namespace lockstep
