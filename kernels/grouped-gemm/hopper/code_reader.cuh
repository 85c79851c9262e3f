// A consumer's end of the pipeline of codes. It hands them out in rounds of 64 of K, each with its factors.
//
// Codes are read as they are stored, 16 rows by 16 columns to a fragment, and an MN-major B is transposed afterwards.
// So dgrad reads the weights of the forward pass. A thread has two rows of a fragment, and one `Factors` for both.
#pragma once
#include "common/wgmma_registers.cuh"
#include "grouped-gemm/block_scales.cuh"
#include "grouped-gemm/hopper/code_storage.cuh"

// The run of K that one `Factors` serves.
constexpr u32 RUN = BLOCKS_ALONG_K && Format::LENGTH > 16 ? 32 : 16;

// Where blocks do not run along K, each lane's scale lies in another line of L1, and those loads take the bandwidth that
// wgmma needs. But the consumer's four warps want neighbouring bytes. So a warp fetches a quarter of the lines for all
// four, and they trade. Only a stage of four-bit codes has room for that.
constexpr bool TRADES_SCALES = !BLOCKS_ALONG_K && B::Type::BITS == 4;

// The factors of one stage of codes. The rows of a checkpoint's scales start at any byte, which rules out TMA. The four
// lanes of a quad need the same ones, so each fetches a quarter, a stage ahead, and shuffles hand them out.
class QuadFactors {
 public:
  // Starts fetching those of a tile's first stage. `col` is the first of the warp's 16 columns.
  DEVICE void begin(const BlockScales& view, const Problem& problem, u32 col) {
    scales = view, lines = scale_lines(problem), extent = scale_extent(problem), this->col = col;
    UNROLL for (u32 i = 0; i < 2; ++i) rows[i] = scales.row(min(col + m_line_of(2 * i), lines - 1));
    own_k = (TRADES_SCALES ? own_warp() : lane_id() % 4) * HELD * RUN;
    if (TRADES_SCALES) this->col += lane_id() % 4 * 16 - warp_line();
    fetch();
  }

  // Starts fetching the next stage. Past the end there are only codes of zero, which any finite scale suits.
  DEVICE void fetch() {
    UNROLL for (u32 i = 0, k = own_k; i < HELD; ++i, k += RUN) {
      UNROLL for (u32 j = 0; j < 2; ++j) {
        const u32 line = k + m_line_of(2 * j);
        const bool exists = BLOCKS_ALONG_K ? k < extent : line < lines && col < extent;
        const Format::Scale* scale = BLOCKS_ALONG_K ? rows[j] + scales.offset(own_k / Format::LENGTH) + i
                                                    : scales.row(line) + scales.offset(col / Format::LENGTH);
        fetched[i][j] = exists ? load<Format::Scale>(scale) : 0;
      }
    }
    own_k += CODE_K;
  }

  // A 4 x 4 transpose of what was fetched, between the consumer's warps and the members of a quad. It goes through the
  // unused half of the full `stage`, and is read back before that is released, so TMA needs no fence. The exclusive or
  // keeps the consumers apart, and a warp's reads in different banks.
  DEVICE void trade(CodeStage& stage) {
    const u32 consumer = threadIdx.x / WARPGROUP - 1;
    const auto place = [&](u32 warp, u32 member) -> uint4& {
      return stage.boxes[warp / 2].chunk(warp % 2 * WARP + lane_id() / 4 * 4 + member, 4 + (warp ^ consumer));
    };
    place(own_warp(), lane_id() % 4) = {fetched[0][0], fetched[0][1], fetched[1][0], fetched[1][1]};
    sync_named<WARPGROUP>(consumer);
    const uint4 own = place(lane_id() % 4, own_warp());
    fetched[0][0] = own.x, fetched[0][1] = own.y, fetched[1][0] = own.z, fetched[1][1] = own.w;
  }

  // Takes up the stage that was fetched.
  DEVICE void take_up() {
    u32 largest = 0;
    UNROLL for (const auto& [a, b] : fetched) largest = max(largest, max(a, b));
    folded = EXPANSION != Expansion::Mxfp4 || __all_sync(ALL_LANES, Mxfp4Factors::can_fold(largest));
    UNROLL for (u32 i = 0; i < HELD; ++i) held[i] = Format::factors(fetched[i][0], fetched[i][1], true);
    if (__builtin_expect(!folded, false)) {
      UNROLL for (u32 i = 0; i < HELD; ++i) held[i] = Format::factors(fetched[i][0], fetched[i][1], false);
    }
    UNROLL for (Format::Factors& factors : held) fence(factors);
  }

  // For the `run`-th run of the stage's `round`-th round.
  DEVICE Format::Factors at(u32 round, u32 run) const {
    return __shfl_sync(ALL_LANES, held[run % HELD], round * (4 * BOX_K / CODE_K) + run / HELD, 4);
  }

  u32 folded;

 private:
  static constexpr u32 HELD = CODE_K / RUN / 4;
  static_assert(!TRADES_SCALES || HELD == 2);

  static DEVICE u32 own_warp() { return warp_line() / 16; }
  static DEVICE void fence(u32& factors) { asm volatile("" : "+r"(factors)::"memory"); }
  static DEVICE void fence(u64& factors) { asm volatile("" : "+l"(factors)::"memory"); }

  BlockScales scales;
  const Format::Scale* rows[2];
  u32 lines, extent, col, own_k;  // `col` is the first of the warp that this lane fetches for
  u32 fetched[HELD][2];
  Format::Factors held[HELD];
};

// A warp's 16 lines by 64 of K, on their way from codes to wgmma's fragments.
struct Round {
  Fragment fragments[WGMMAS_PER_BOX];
  Format::Factors factors[BOX_K / RUN];
  u32 folded;

  DEVICE bool is_folded() const { return EXPANSION != Expansion::Mxfp4 || folded; }

  // The first step. Until then a four-bit word has the pairs of the whole quad.
  DEVICE void widen() {
    for_each_pair([](u32 codes) { return Format::widen(codes, B::Type::BITS == 4 ? lane_id() % 4 : 0); });
    if (TURNS_FIRST) UNROLL for (Fragment& fragment : fragments) fragment = transposed(fragment);
    UNROLL for (Fragment& fragment : fragments) fence_fragment(fragment);
  }

  // Follows where the factors are not folded.
  DEVICE void restore() {
    for_each_pair([](u32 tiny) { return TinyPair::restored(tiny); });
  }

  // The last step.
  DEVICE void scale() {
    UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) {
      u32* const words = fragments[i].words;
      UNROLL for (u32 w = 0; w < 4; w += 2) {
        words[w] = Format::scale<0>(words[w], factors[16 * i / RUN]);
        words[w + 1] = Format::scale<1>(words[w + 1], factors[16 * i / RUN]);
      }
      if (!BLOCKS_ALONG_K) fragments[i] = transposed(fragments[i]);
    }
    UNROLL for (Fragment& fragment : fragments) fence_fragment(fragment);
  }

 private:
  static constexpr bool TURNS_FIRST = BLOCKS_ALONG_K && !B::K_MAJOR;

  template <class Change> DEVICE void for_each_pair(Change change) {
    UNROLL for (Fragment& fragment : fragments) { UNROLL for (u32& pair : fragment.words) pair = change(pair); }
  }
};

class CodeReader {
 public:
  DEVICE CodeReader(SharedStorage& shared, u32 consumer) : storage(CodeStorage::after(shared)) {
    const u32 line = consumer * BOX_ROWS + warp_line(), in_quad = BITS == 8 ? lane_id() % 4 * 2 : 0;
    const u32 row = (B::K_MAJOR ? line : 0) + m_line_of(0), byte = B::K_MAJOR ? 0 : line * BITS / 8;
    own = from_lane(row * BOX_BYTES + (byte ^ m_line_of(0) * 16) + in_quad, lane_id());
  }

  // Takes up the next stage.
  DEVICE void enter() {
    if constexpr (TRADES_SCALES) {
      storage.pipeline.consumer_wait(state);
      factors.trade(storage.stages[state.index]);
      factors.take_up();
    } else {
      const bool is_full = storage.pipeline.full[state.index].has_ended(state.phase);
      factors.take_up();
      if (!is_full) storage.pipeline.consumer_wait(state);
    }
    // Before the wait, the loads would need registers of their own, and a move that waits for them.
    factors.fetch();
  }

  // Returns the stage that it has left. That is released once its codes have been widened: a load from shared memory can
  // queue for longer than TMA takes to refill it.
  DEVICE u32 leave() {
    const u32 left = state.index;
    state.advance();
    return left;
  }

  DEVICE void release(u32 stage) {
    if (stage != NONE && lane_id() == 0) storage.pipeline.empty[stage].arrive();
  }

  // Starts loading the stage's `index`-th round.
  DEVICE Round read(u32 index) const {
    Round round;
    UNROLL for (u32 line = 0; line < 2; ++line) {
      UNROLL for (u32 i = 0; i < WGMMAS_PER_BOX; ++i) {
        const uint2 codes = codes_at(index, i, line);
        round.fragments[i].words[line] = codes.x, round.fragments[i].words[2 + line] = codes.y;
      }
    }
    UNROLL for (u32 run = 0; run < BOX_K / RUN; ++run) round.factors[run] = factors.at(index, run);
    round.folded = factors.folded;
    return round;
  }

  QuadFactors factors = {};

 private:
  static constexpr u32 BITS = B::Type::BITS;

  // Both halves of this thread's first or second row, in the `i`-th fragment of a round. The swizzle is one exclusive or,
  // since all those rows are a multiple of eight apart.
  DEVICE uint2 codes_at(u32 round, u32 i, u32 line) const {
    const u32 row = (B::K_MAJOR ? 0 : round * BOX_K + 16 * i) + 8 * line;
    const u8* first = reinterpret_cast<const u8*>(&storage.stages[state.index]) + row * BOX_BYTES;
    if constexpr (BITS == 8) {
      const u16* pairs = reinterpret_cast<const u16*>(first + (B::K_MAJOR ? own ^ round * 64 ^ i * 16 : own));
      return {pairs[0], pairs[4]};
    } else if constexpr (B::K_MAJOR) {
      const uint4 chunk = *reinterpret_cast<const uint4*>(first + (own ^ round * 32 ^ i / 2 * 16));
      return i % 2 ? uint2{chunk.z, chunk.w} : uint2{chunk.x, chunk.y};
    } else {
      return *reinterpret_cast<const uint2*>(first + own);
    }
  }

  CodeStorage& storage;
  PipelineState<CODE_STAGES> state;
  u32 own;  // this thread's first byte in a stage. The shuffle keeps ptxas from working it out again in every round
};
