// The fast Walsh-Hadamard transform of runs of ORDER * 2^RUN_BITS elements, in F32 and with no shuffles.
// A block takes whole runs, and each thread 64 values. Every bit of an element's index needs one
// butterfly stage, done in whichever of three rounds has that bit inside a thread:
//
//   on the way in      bits 0..2, within a line, and three high bits, across a thread's lines
//   in shared memory   the 3 to 6 bits above those of a line; then the small matrix, if there is one
//   on the way out     the next three bits
//
// So lanes sit on neighbouring lines in both global accesses, at any size.
//
// Constants: ELEMENT, ACCESS; RUN_BITS, ORDER, MATRIX; SIGNS; PASSES; RESIDENT.
#include "hadamard/butterfly.cuh"
#include "hadamard/slab.cuh"
#include "hadamard/small_matrix.cuh"

enum class Signs { None, Before, After };

struct Params {
  Matrix x, out;
  const float* signs;  // for each column
  float scale;
  u32 ahead;  // the blocks that run at once
};
static_assert(sizeof(Params) == PARAMS_BYTES);

constexpr u32 MIDDLE_BITS = RUN_BITS > 11 ? RUN_BITS - 9 : RUN_BITS > 9 ? RUN_BITS - 6 : 3;
// The lowest of the three bits that tell a thread's lines apart.
constexpr u32 OUT_BIT = 3 + MIDDLE_BITS, IN_BIT = RUN_BITS > 11 ? OUT_BIT + 3 : OUT_BIT;
static_assert(SLAB % (ORDER << RUN_BITS) == 0 && SLAB % (LINES << IN_BIT) == 0 && (PASSES == 1 || RUN_BITS >= 3));

// How many values the stages from `bit` up combine, when at most `count` of them are at hand.
__device__ constexpr u32 span(i32 bit, i32 count) {
  return RUN_BITS <= bit ? 1 : RUN_BITS - bit < count ? 1 << (RUN_BITS - bit) : 1 << count;
}

// The first element of this thread's line `i`.
template <u32 BIT> DEVICE u32 line_start(u32 i) {
  const u32 own = threadIdx.x * LINE;
  return (own >> BIT << BIT) * LINES + own % (1 << BIT) + (i << BIT);
}

// The slab in shared memory. Every line is cut into pieces that are kept in separate planes, so that lanes
// write consecutive bytes. After the first round the planes never mix, and a large slab sends
// them through one after the other.
class Exchange {
 public:
  static constexpr u32 PIECES = PASSES > 2 ? PASSES : 2, PIECE = LINE / PIECES, PLANES = PIECES / PASSES;
  struct alignas(4 * PIECE) Piece {
    float values[PIECE];
  };

  // Words from the start. The padding spreads the lanes of the middle round over the banks.
  static __device__ constexpr u32 word(u32 index) {
    return index / PIECE % PLANES * PLANE + index / LINE * PIECE + (index >> OUT_BIT) * PIECE + index % PIECE;
  }

  // One piece of this thread's line `i`.
  template <u32 BIT> DEVICE Piece& piece(u32 i, u32 part) {
    return reinterpret_cast<Piece&>((words + word(line_start<BIT>(0)))[word((i << BIT) + PIECE * part)]);
  }

  // Applies `transform` to every COUNT values that lie STRIDE apart.
  template <u32 COUNT, u32 STRIDE, class Transform> DEVICE void round(Transform transform) {
    // Where no carry crosses a field of `word`, a thread's addresses differ by constants.
    constexpr bool LINEAR = STRIDE >= LINE && (STRIDE >> OUT_BIT || (STRIDE * COUNT & STRIDE * COUNT - 1) == 0);
    NO_UNROLL for (u32 item = threadIdx.x; item < SLAB / PASSES / COUNT; item += THREADS) {
      const u32 rank = PASSES == 1 ? item : item / PIECE * LINE + item % PIECE,
                first = rank / STRIDE * STRIDE * COUNT + rank % STRIDE;
      const auto at = [&](u32 i) -> float& {
        return LINEAR ? (words + word(first))[word(i * STRIDE)] : words[word(first + i * STRIDE)];
      };
      float values[COUNT];
      UNROLL for (u32 i = 0; i < COUNT; ++i) values[i] = at(i);
      transform(values);
      UNROLL for (u32 i = 0; i < COUNT; ++i) at(i) = values[i];
    }
    __syncthreads();
  }

 private:
  static constexpr u32 PLANE = round_up(SLAB / PIECES + (SLAB >> OUT_BIT) * PIECE, 32) + 16;
  alignas(16) float words[PLANES * PLANE];
};
static_assert(sizeof(Exchange) <= SHARED_BYTES);

// Takes `v` from the lines of the way in to those of the way out.
DEVICE void middle_rounds(Exchange& exchange, float (&v)[LINES * LINE]) {
  constexpr u32 PIECE = Exchange::PIECE;
  UNROLL for (u32 pass = 0; pass < PASSES; ++pass) {
    const auto each_piece = [&](auto visit) {
      UNROLL for (u32 i = 0; i < LINES; ++i) {
        UNROLL for (u32 part = pass; part < pass + Exchange::PLANES; ++part)
            visit(i, part, v + i * LINE + PIECE * part);
      }
    };
    if (pass > 0) __syncthreads();
    each_piece([&](u32 i, u32 part, float* own) {
      Exchange::Piece piece;
      UNROLL for (u32 j = 0; j < PIECE; ++j) piece.values[j] = own[j];
      exchange.piece<IN_BIT>(i, part) = piece;
    });
    __syncthreads();
    if constexpr (RUN_BITS > 3) {
      exchange.round<1 << MIDDLE_BITS, LINE>([](auto& values) { butterflies<1, span(3, MIDDLE_BITS)>(values); });
    }
    if constexpr (ORDER > 1)
      exchange.round<ORDER, 1 << RUN_BITS>([](auto& values) { multiply_by_small_matrix(values); });
    each_piece([&](u32 i, u32 part, float* own) {
      const Exchange::Piece piece = exchange.piece<OUT_BIT>(i, part);
      UNROLL for (u32 j = 0; j < PIECE; ++j) own[j] = piece.values[j];
    });
  }
}

template <u32 BIT> DEVICE void apply_signs(const Params& p, const Slab& slab, float (&v)[LINES * LINE]) {
  UNROLL for (u32 i = 0; i < LINES; ++i) {
    UNROLL for (u32 j = 0, col = slab.col_of(line_start<BIT>(i)); j < LINE;
                ++j, col = col + 1 < p.x.cols ? col + 1 : 0) {
      v[i * LINE + j] *= p.signs[col];
    }
  }
}

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void fwht(const __grid_constant__ Params p) {
  extern __shared__ __align__(16) u8 memory[];
  await_earlier_kernels();
  const Slab slab(blockIdx.x, p.x.rows, p.x.cols);

  Line<ELEMENT> lines[LINES];
  UNROLL for (u32 i = 0; i < LINES; ++i) lines[i] = slab.load(p.x, line_start<IN_BIT>(i));
  // A block that is alone on its SM has no neighbour to keep memory busy while it computes.
  if (RESIDENT == 1) slab.prefetch(p.x, p.ahead);
  float v[LINES * LINE];
  UNROLL for (u32 i = 0; i < LINES * LINE; ++i) v[i] = lines[i / LINE][i % LINE];
  if (SIGNS == Signs::Before) apply_signs<IN_BIT>(p, slab, v);

  butterflies<1, span(0, 3)>(v);
  if (IN_BIT != OUT_BIT) butterflies<LINE, LINE * span(IN_BIT, 3)>(v);
  if (RUN_BITS > 3 || ORDER > 1) middle_rounds(*reinterpret_cast<Exchange*>(memory), v);
  butterflies<LINE, LINE * span(OUT_BIT, 3)>(v);

  if (SIGNS == Signs::After) apply_signs<OUT_BIT>(p, slab, v);
  UNROLL for (u32 i = 0; i < LINES; ++i) {
    slab.save(p.out, line_start<OUT_BIT>(i), make_line<ELEMENT>([&](u32 j) { return v[i * LINE + j] * p.scale; }));
  }
}
