// The warps that fill the stages. Each runs as far ahead as there are stages, across tiles.
#pragma once
#include "common/dependent_launch.cuh"
#include "common/line_io.cuh"
#include "moe/decode/shared_storage.cuh"

DEVICE void prefetch_to_l1(const void* address) { asm volatile("prefetch.global.L1 [%0];" ::"l"(address)); }

// One warp streams the weights by TMA. Nothing else reads them, so L2 gives them up first, unless it has fetched parts of
// later k-blocks with them.
DEVICE void load_weights(const Params& p, SharedStorage& shared) {
  const CacheHint hint = p.is_ragged ? CacheHint::EvictNormal : CacheHint::EvictFirst;
  // How many k-blocks before its last a block releases the down projection. Four-bit consumers are far behind by then.
  constexpr u32 LEAD = IS_FP4 ? 0 : 4;
  PipelineState<STAGES> state, oldest;
  u32 issued = 0;
  shared.schedule.for_each_tile(p, [&](const Tile& tile) {
    const auto coord = [&](u32 i, u32 consumer) {
      const u32 k = i * (WEIGHT_TYPE::BITS == 16 ? BLOCK_K : BOX_BYTES), line = tile.first_line(p, consumer);
      return TRANSPOSED ? Coord{line, k, tile.expert} : Coord{k, line, tile.expert};
    };
    NO_UNROLL for (u32 i = 0; i < k_blocks_of(p); ++i, state.advance()) {
      if (IS_UP && tile.is_last && k_blocks_of(p) - i <= LEAD) release_next_kernel();
      if (IS_FP4 && p.in_flight < STAGES && issued++ >= p.in_flight)
        shared.pipeline.consumer_wait(oldest), oldest.advance();
      shared.pipeline.producer_acquire(state);
      if (!elect_one()) continue;
      Barrier& full = shared.pipeline.full[state.index];
      full.arrive_expecting(sizeof(Stage::weights));
      UNROLL for (u32 consumer = 0; consumer < CONSUMERS; ++consumer) {
        Box& box = reinterpret_cast<Box&>(shared.stages[state.index].weights[consumer]);
        tma_load<1>(box, p.maps[consumer], coord(i, consumer), full, hint);
      }
    }
  });
  if (IS_UP) release_next_kernel();
}

// One warp brings their scales. Past the end of a line it writes zeros, which suit the codes that TMA puts there.
DEVICE void load_scales(const Params& p, SharedStorage& shared) {
  constexpr u32 TOGETHER = WARP / Window::WORDS, EACH = CONSUMERS * LINES / TOGETHER;
  const u32 word = lane_id() % Window::WORDS, own = lane_id() / Window::WORDS;
  const u32 blocks = ceil_div(p.input.cols, BLOCK_K / Window::SCALES);
  PipelineState<STAGES> state;
  shared.schedule.for_each_tile(p, [&](const Tile& tile) {
    LineScales lines[EACH];
    UNROLL for (u32 i = 0; i < EACH; ++i) lines[i] = {p, tile, i * TOGETHER / LINES, i * TOGETHER % LINES + own};

    NO_UNROLL for (u32 k_block = 0; k_block < k_blocks_of(p); ++k_block, state.advance()) {
      // Copies this lane's word of each of its lines, of which `bytes_from(start)` are the line's own.
      const auto copy = [&](auto bytes_from) {
        UNROLL for (u32 i = 0; i < EACH; ++i) {
          Window& window = shared.scales(state.index).lines[i * TOGETHER / LINES][i * TOGETHER % LINES + own];
          const i32 start = word * Window::WORD_BYTES - lines[i].skew(k_block);
          copy_word_async(window.words[word], lines[i].of(k_block) + start, bytes_from(start));
        }
      };
      const i32 left = Window::SCALES > 1 ? blocks - k_block * Window::SCALES : Window::BYTES;
      shared.pipeline.producer_acquire(state);
      if (left >= i32(sizeof(Window))) {
        copy([](i32) { return Window::WORD_BYTES; });
      } else {
        copy([&](i32 start) { return min(max(left - start, 0), i32(Window::WORD_BYTES)); });
      }
      shared.pipeline.full[state.index].arrive_after_copies();
    }
  });
  commit_copies(), await_copies<0>();
}

// Two warps gather the tokens, eight lanes to a row. Rows that a tile lacks keep what they held, which only feeds sums
// that are dropped.
DEVICE void gather_tokens(const Params& p, SharedStorage& shared) {
  constexpr u32 TOGETHER = 2 * WARP / 8, EACH = BLOCK_M / TOGETHER;
  const u32 chunk = threadIdx.x % 8, own = threadIdx.x / 8 % TOGETHER, place = PERMUTES ? spread(chunk) : chunk;
  PipelineState<STAGES> state;
  shared.schedule.for_each_tile(p, [&](const Tile& tile) {
    const u8* sources[EACH];
    UNROLL for (u32 i = 0; i < EACH; ++i) sources[i] = tile.input_row(p, i * TOGETHER + own) + 16 * chunk;
    NO_UNROLL for (u32 k = 0; k < p.input.cols; k += BLOCK_K, state.advance()) {
      shared.pipeline.producer_acquire(state);
      UNROLL for (u32 i = 0; i < EACH; ++i) {
        if (i * TOGETHER + own >= tile.rows) break;
        UNROLL for (u32 slab = 0; slab < SLABS; ++slab) {
          // The swizzle repeats every eight rows.
          uint4* target = &shared.stages[state.index].tokens[slab].chunk(own, place) + i * TOGETHER * (BOX_BYTES / 16);
          const bool inside = k + slab * SLAB_K + 8 * chunk < p.input.cols;
          copy_async_or_zero(*target, sources[i] + 2 * u64(k) + slab * BOX_BYTES, inside);
        }
      }
      shared.pipeline.full[state.index].arrive_after_copies();
    }
  });
  commit_copies(), await_copies<0>();
}

// Casts one k-block of eight rows from `top` to FP8, half a warp to a row. `acquire` is called once their loads are in
// flight.
template <class Acquire>
DEVICE void cast_rows(const Params& p, const Tile& tile, u32 top, u32 k, Slab& codes, float* scales, Acquire acquire) {
  constexpr u32 TEAM = 16, EACH = 4;
  const u32 member = lane_id() % TEAM, first = top + lane_id() / TEAM, col = k + 8 * member;
  Line<TYPE> lines[EACH];
  UNROLL for (u32 i = 0, row = first; i < EACH; ++i, row += 2) {
    const u8* source = tile.input_row(p, row);
    lines[i] = load_line<TYPE, true>(source, col, row < tile.rows && col < p.input.cols ? 8 : 0);
    if (const u32 next = col + TOKEN_WARPS * BLOCK_K; row < tile.rows && next < p.input.cols)
      prefetch_to_l1(source + 2 * u64(next));
  }
  acquire();
  UNROLL for (u32 i = 0, row = first; i < EACH; ++i, row += 2) {
    if (top + 2 * i >= tile.rows) break;
    const float scale = p.rule.scale<E4M3>(team_amax<TEAM>(lines[i]), TYPE::LARGEST);
    reinterpret_cast<Line<E4M3>*>(&codes.chunk(row, member / 2))[member % 2] =
        make_line<E4M3>([&](u32 j) { return lines[i][j] * scale; });
    if (member == 0) scales[row] = __frcp_rn(scale);
  }
}

// Where the tokens are multiplied in FP8, they are cast on their way in, which spares two launches. That takes them
// through registers, so the warps take turns at the stages.
DEVICE void cast_tokens(const Params& p, SharedStorage& shared, u32 warp) {
  static_assert(!CASTS || TOKEN_WARPS <= STAGES, "a warp could wait for a phase that is two ahead");
  PipelineState<STAGES> state{warp};
  u32 k_block = warp;
  shared.schedule.for_each_tile(p, [&](const Tile& tile) {
    NO_UNROLL for (; k_block < k_blocks_of(p); k_block += TOKEN_WARPS) {
      NO_UNROLL for (u32 top = 0; top < tile.rows; top += 8) {
        cast_rows(p, tile, top, k_block * BLOCK_K, shared.stages[state.index].tokens[0],
                  shared.scales(state.index).rows, [&] { shared.pipeline.producer_acquire(state); });
      }
      fence_async_shared();
      arrive_as_warp(shared.pipeline.full[state.index]);
      UNROLL for (u32 i = 0; i < TOKEN_WARPS; ++i) state.advance();
    }
    k_block -= k_blocks_of(p);
  });
}
