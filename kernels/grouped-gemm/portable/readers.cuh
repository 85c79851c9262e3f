// Readers turn a loader's stage into the tensor core's fragments. A warp makes one for its lines of each operand:
//
//   Type, PARTS                what the tensor core multiplies, and in how many instructions along K it takes a step
//   read(stage, strip, step)   starts loading a step of 16 lines, a step before it is multiplied
//   fragment(raw, part)        makes a fragment of what `read` gave
//
// The two readers of a product must agree on PARTS, and on the order of K.
#pragma once
#include "common/expand.cuh"
#include "common/mma.cuh"
#include "grouped-gemm/portable/loaders.cuh"

// For elements that the tensor core takes as they are. ON_M is the side that they go to.
template <class Traits, bool ON_M> class PlainReader {
 public:
  using Type = typename Traits::Type;
  using Raw = Fragment;
  static constexpr u32 PARTS = 1;

  // The N side is loaded K first, which puts each instruction's two words in neighbouring registers.
  DEVICE explicit PlainReader(u32 first_line) {
    const u32 matrix = lane_id() / 8, line = first_line + (ON_M ? matrix % 2 : matrix / 2) * 8;
    const u32 half = ON_M ? matrix / 2 : matrix % 2;
    const u32 row = (Traits::K_MAJOR ? line : line / BOX_ROWS * BOX_ROWS + half * 8) + lane_id() % 8;
    own = row * BOX_BYTES + ((Traits::K_MAJOR ? half : line % BOX_ROWS / 8) ^ lane_id() % 8) * 16;
  }

  DEVICE Raw read(const BoxStage& stage, u32 strip, u32 step) const {
    const u32 down = Traits::K_MAJOR ? strip : step, across = Traits::K_MAJOR ? step : strip;
    const u8* row = reinterpret_cast<const u8*>(&stage) + (own ^ across * 32) + down * 16 * BOX_BYTES;
    const Fragment f = ldmatrix<!Traits::K_MAJOR>(*reinterpret_cast<const uint4*>(row));
    return ON_M ? f : Fragment{f.words[0], f.words[2], f.words[1], f.words[3]};
  }

  static DEVICE Fragment fragment(const Raw& raw, u32) { return raw; }

 private:
  u32 own;  // the byte of the stage that this lane names, for the first strip and step
};

// For FP8 where the tensor core has no instruction for it. Codes are widened to F16, exactly, once they are in
// registers. A thread's four neighbouring codes stand for its four places among 16 of K.
template <class Traits, bool ON_M> class WideningReader : public PlainReader<Traits, ON_M> {
  using Code = typename Traits::Type;

 public:
  using Type = F16;
  static constexpr u32 PARTS = 2;

  using PlainReader<Traits, ON_M>::PlainReader;

  static DEVICE Fragment fragment(const Fragment& raw, u32 part) {
    const auto pair = [&](u32 lower, u32 half) { return widen_pair<Code>(raw.words[2 * part + lower], half); };
    return {pair(0, 0), pair(1, 0), pair(0, 1), pair(1, 1)};
  }
};

template <class Traits, bool ON_M> using Reader =
    Either<Traits::Type::BITS == 8 && !HAS_FP8_MMA, WideningReader<Traits, ON_M>, PlainReader<Traits, ON_M>>;
