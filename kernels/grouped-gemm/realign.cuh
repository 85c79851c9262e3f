// Filling a box from rows that start at any element, which neither TMA nor cp.async can do.
//
// A row's 128 bytes lie in nine aligned chunks. Eight are copied to the row's place and one to a spare place, so loads in
// flight take no registers. Once they have landed, each lane shifts one row into place. The eight are whole sectors,
// which L2 would otherwise send twice, so the spare chunk is the first or the last.
//
// Rows that all start at multiples of 8 bytes can go straight to their places, in words of that size. The portable
// kernel has no registers for that choice.
#pragma once
#include "grouped-gemm/source.cuh"

constexpr u32 CHUNK_BYTES = 16, SECTOR_BYTES = 32, ROW_CHUNKS = BOX_BYTES / CHUNK_BYTES;
constexpr u32 WORD_BYTES = 8, ROW_WORDS = BOX_BYTES / WORD_BYTES;

// What is left to do to a row, in one register.
struct RowNote {
  u16 bits;

  static DEVICE RowNote of(u32 shift, u32 excess) { return {u16(shift + excess * SECTOR_BYTES)}; }

  // Where the row starts in its sector, and how many bytes at its end lie past K.
  DEVICE u32 shift() const { return bits % SECTOR_BYTES; }
  DEVICE u32 excess() const { return bits / SECTOR_BYTES; }
};

// What 32 rows need until they are in place.
struct Spares {
  uint4 chunks[WARP];
  RowNote notes[WARP];
};

// The `part`-th 32 rows of some boxes, which one warp fills.
class RowsPlace {
 public:
  DEVICE RowsPlace(Box* boxes, Spares* spares, u32 part)
      : address(shared_address(boxes) + part * WARP * BOX_BYTES), spares(spares[part]) {}

  // The swizzle comes last, or the compiler would keep every chunk's offset in a register of its own.
  DEVICE uint4& at(u32 row, u32 chunk) const {
    const u32 swizzled = address + row * BOX_BYTES + row % 8 * CHUNK_BYTES ^ chunk * CHUNK_BYTES;
    return *static_cast<uint4*>(__cvta_shared_to_generic(swizzled));
  }

  // Those of this lane's row.
  DEVICE uint4& spare() const { return spares.chunks[lane_id()]; }
  DEVICE RowNote& note() const { return spares.notes[lane_id()]; }

 private:
  const u32 address;
  Spares& spares;
};

// Moves some chunks down by `shift % 16` bytes, which leaves the last one undefined. Branches around the steps would
// cost a tenth of the speed where all three are needed.
template <u32 CHUNKS> DEVICE void shift_down(uint4 (&chunks)[CHUNKS], u32 shift) {
  constexpr u32 KEPT = 4 * (CHUNKS - 1);
  u32* const words = reinterpret_cast<u32*>(chunks);
  UNROLL for (u32 w = 0; w < KEPT + 2; ++w) words[w] = shift & 8 ? words[w + 2] : words[w];
  UNROLL for (u32 w = 0; w < KEPT + 1; ++w) words[w] = shift & 4 ? words[w + 1] : words[w];
  UNROLL for (u32 w = 0; w < KEPT; ++w) words[w] = __funnelshift_r(words[w], words[w + 1], 8 * shift);
}

// Clears this lane's row from `byte` on.
DEVICE void clear_row(const RowsPlace& place, u32 byte) {
  u8* const partial = reinterpret_cast<u8*>(&place.at(lane_id(), byte / CHUNK_BYTES));
  NO_UNROLL for (; byte % CHUNK_BYTES != 0; ++byte) partial[byte % CHUNK_BYTES] = 0;
  NO_UNROLL for (; byte < BOX_BYTES; byte += CHUNK_BYTES) place.at(lane_id(), byte / CHUNK_BYTES) = {};
}

// Each lane shifts its row into place, once the copies of all have landed. There must be registers for AT_ONCE chunks.
template <u32 AT_ONCE> DEVICE void shift_rows(const RowsPlace& place, RowNote note) {
  const u32 is_late = note.shift() / CHUNK_BYTES;
  const auto read = [&](u32 chunk) -> uint4 {
    const bool is_spare = chunk == 0 && is_late || chunk == ROW_CHUNKS && !is_late;
    return is_spare ? place.spare() : place.at(lane_id(), chunk - is_late);
  };
  if (note.shift() != 0) {
    uint4 next = read(0);
    UNROLL for (u32 first = 0; first < ROW_CHUNKS; first += AT_ONCE) {
      uint4 chunks[AT_ONCE + 1] = {next};
      UNROLL for (u32 i = 1; i <= AT_ONCE; ++i) next = chunks[i] = read(first + i);
      shift_down(chunks, note.shift());
      UNROLL for (u32 i = 0; i < AT_ONCE; ++i) place.at(lane_id(), first + i) = chunks[i];
    }
  }
  if (note.excess() != 0) clear_row(place, BOX_BYTES - note.excess());
}

// Copies the `part`-th 32 rows of an operand's boxes, for each k-block of a tile. All lanes call everything together.
template <class Traits, bool HAS_WORDS = false> class RowCopier {
  static constexpr u32 ELEMENT_BYTES = Source<Traits>::ELEMENT_BYTES, AT_ONCE = WARP / ROW_CHUNKS;

 public:
  // The tile has `lines` from `first_line` on, and one of its k-blocks starts at `some_k`.
  DEVICE RowCopier(const Source<Traits>& source, u32 part, u32 first_line, u32 lines, u32 some_k)
      : source(source),
        part(part),
        line(first_line + (Traits::K_MAJOR ? part * WARP : part / 2 * BOX_ROWS)),
        is_used(line - first_line < lines),
        inner(inner_range()) {
    const auto start_at = [&](u32 place, u32 k) { return start_of(row_at(k) + place, col_at(k)); };
    origin = opaque(start_at(team(), 0));
    to_spare = opaque(u32(spare_of(start_at(lane_id(), some_k)) - start_at(team(), some_k)));
    shift = start_at(lane_id(), some_k) % SECTOR_BYTES;
    if (HAS_WORDS && !Traits::GATHERED && __reduce_or_sync(ALL_LANES, shift) % CHUNK_BYTES == WORD_BYTES) {
      origin = opaque(start_at(word_team(), 0) + own_word() * WORD_BYTES), to_spare = IN_WORDS;
    }
  }

  // Starts loading where Gathered rows lie, for the `copy` at `k`.
  DEVICE void fetch_index(u32 k) {
    if (Traits::GATHERED && is_used) index = source.index_of(row_at(k) + lane_id());
  }

  // Starts the copies of the k-block at `k`.
  DEVICE void copy(const RowsPlace& place, i32 k) const {
    if (!is_used) return void(place.note() = {});
    const u32 row = row_at(k) + lane_id(), own = Traits::GATHERED ? source.gathered_row(row, index) : row;
    const auto whole_shift = [&] { return Traits::GATHERED ? u32(start_of(own, col_at(k)) % SECTOR_BYTES) : shift; };
    u32 shift_left;
    if (k < inner.first || k > inner.last) {
      copy_at_edge(place, own, col_at(k)), shift_left = whole_shift();
    } else if constexpr (Traits::GATHERED) {
      copy_gathered(place, own, col_at(k)), shift_left = whole_shift();
    } else if (HAS_WORDS && to_spare == IN_WORDS) {
      copy_words(place, k), shift_left = 0;
    } else {
      copy_in_order(place, k), shift_left = whole_shift();
    }
    const u32 excess = Traits::K_MAJOR ? BOX_BYTES - source.bytes_from(k, BOX_BYTES) : 0;
    place.note() = RowNote::of(shift_left, excess);
  }

 private:
  struct Range {
    i32 first, last;
  };

  // Eight lanes copy a row, a chunk each.
  static DEVICE u32 team() { return lane_id() / ROW_CHUNKS; }
  static DEVICE u32 own_chunk() { return lane_id() % ROW_CHUNKS; }

  // Or sixteen, a word each. There is then no spare chunk, and `to_spare` says so: a flag would take a register.
  static DEVICE u32 word_team() { return lane_id() / ROW_WORDS; }
  static DEVICE u32 own_word() { return lane_id() % ROW_WORDS; }
  static constexpr i32 IN_WORDS = -0x7FFFFFFF;

  // This lane's place among the four rows from `top`. The swizzle repeats every eight rows.
  static DEVICE uint4& target(const RowsPlace& place, u32 top) {
    return (&place.at(top % 8 + team(), own_chunk()))[top / 8 * 8 * ROW_CHUNKS];
  }

  DEVICE u32 row_at(u32 k) const { return Traits::K_MAJOR ? line : k + part % 2 * WARP; }
  DEVICE u32 col_at(u32 k) const { return Traits::K_MAJOR ? k : line; }
  DEVICE u64 start_of(u32 row, u32 col) const { return u64(source.address(row, col)); }
  static DEVICE const u8* pointer(u64 address) { return reinterpret_cast<const u8*>(address); }

  // For the row that starts at an address: this lane's chunk of the eight, and the spare one.
  static DEVICE u64 chunk_of(u64 start) {
    const u64 sector = (start + (CHUNK_BYTES + own_chunk() / 2 * SECTOR_BYTES)) / SECTOR_BYTES * SECTOR_BYTES;
    return sector | own_chunk() % 2 * CHUNK_BYTES;
  }
  static DEVICE u64 spare_of(u64 start) {
    return start / CHUNK_BYTES * CHUNK_BYTES + (start % SECTOR_BYTES < CHUNK_BYTES ? BOX_BYTES : 0);
  }

  // The k-blocks whose nine chunks may be read whole: they stay in their rows, or reach into a neighbouring one.
  DEVICE Range inner_range() const {
    constexpr i32 REACH = (BOX_BYTES + CHUNK_BYTES) / ELEMENT_BYTES;
    constexpr Range NOWHERE{1, 0};
    if (source.pitch() >= NONE / (2 * WARP)) return NOWHERE;
    const i32 rows = source.rows(), cols = source.cols();
    const bool may_overreach = !Traits::GATHERED && cols >= REACH;
    if constexpr (Traits::K_MAJOR) {
      const bool has_before = may_overreach && source.address(line, 0) >= source.buffer() + CHUNK_BYTES;
      const bool has_after = may_overreach && source.has_row(line + WARP);
      return {has_before ? 0 : i32(CHUNK_BYTES), cols - (has_after ? 1 : REACH)};
    } else {
      if (line >= CHUNK_BYTES && line + REACH <= cols) return {-i32(BOX_ROWS), rows};
      const i32 top = row_at(0);
      return may_overreach ? Range{1 - top, rows - i32(WARP) - 1 - top} : NOWHERE;
    }
  }

  DEVICE void copy_in_order(const RowsPlace& place, i32 k) const {
    const u32 row = opaque(row_at(k) + team());
    u64 start = origin + k * u64(Traits::K_MAJOR ? ELEMENT_BYTES : source.pitch());
    const u8* const spare = pointer(start + to_spare);
    UNROLL for (u32 top = 0; top < WARP; top += AT_ONCE, start += AT_ONCE * source.pitch()) {
      copy_async_or_zero(target(place, top), pointer(chunk_of(start)), source.has_row(row + top));
    }
    copy_async_or_zero(place.spare(), spare, source.has_row(row - team() + lane_id()) && shift != 0);
  }

  DEVICE void copy_words(const RowsPlace& place, i32 k) const {
    constexpr u32 ROWS = WARP / ROW_WORDS, CHUNK_WORDS = CHUNK_BYTES / WORD_BYTES;
    const u32 row = opaque(row_at(k) + word_team()), word = opaque(own_word());
    u64 start = origin + k * u64(Traits::K_MAJOR ? ELEMENT_BYTES : source.pitch());
    UNROLL for (u32 top = 0; top < WARP; top += ROWS, start += ROWS * source.pitch()) {
      auto* chunk = reinterpret_cast<Word<WORD_BYTES>*>(&place.at(top % 8 + word_team(), word / CHUNK_WORDS));
      Word<WORD_BYTES>& target = chunk[top / 8 * 8 * ROW_WORDS + word % CHUNK_WORDS];
      copy_word_async(target, pointer(start), source.has_row(row + top) ? WORD_BYTES : 0);
    }
  }

  // `own` is the source's row for this lane's, here and below.
  DEVICE void copy_gathered(const RowsPlace& place, u32 own, u32 col) const {
    const auto start_at = [&](u32 row) { return u64(advanced(source.address(0, col), row, source.pitch())); };
    UNROLL for (u32 top = 0; top < WARP; top += AT_ONCE) {
      const u32 row = from_lane(own, top + team());
      copy_async_or_zero(target(place, top), pointer(chunk_of(start_at(row))), row != NONE);
    }
    copy_async_or_zero(place.spare(), pointer(spare_of(start_at(own))), own != NONE);
  }

  // This reads nothing outside the operand, and gives zeros there.
  DEVICE void copy_at_edge(const RowsPlace& place, u32 own, u32 col) const {
    NO_UNROLL for (u32 top = 0; top <= WARP; top += AT_ONCE) {
      const bool is_spare = top == WARP;
      const u32 row = from_lane(own, is_spare ? lane_id() : top + team());
      const bool exists = Traits::GATHERED ? row != NONE : source.has_row(row);
      const u64 start = start_of(row, col), address = is_spare ? spare_of(start) : chunk_of(start);
      const i32 skipped = start - address, bytes = exists ? source.bytes_from(col, BOX_BYTES) : 0;
      const u32 count = bytes ? min(max(skipped + bytes, 0), i32(CHUNK_BYTES)) : 0;
      uint4& chunk = is_spare ? place.spare() : place.at(top + team(), own_chunk());
      if (count == 0 || pointer(address) >= source.buffer()) {
        copy_async(chunk, pointer(address), count);
        continue;
      }
      chunk = {};
      NO_UNROLL for (u32 byte = skipped; byte < count; ++byte) {
        reinterpret_cast<u8*>(&chunk)[byte] = load<u8>(pointer(address) + byte);
      }
    }
  }

  // The same value. What is made of it stays where it is written, and is not held in registers from before a loop.
  static DEVICE u32 opaque(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
  }
  static DEVICE u64 opaque(u64 value) { return u64(opaque(u32(value >> 32))) << 32 | opaque(u32(value)); }

  const Source<Traits> source;
  const u32 part, line;
  const bool is_used;  // lines past the tile's last feed only accumulators that are dropped
  const Range inner;
  // Unless the rows are Gathered: where this team's first starts at K = 0, how far this lane's spare chunk is from that,
  // and where this lane's row starts in its sector. The last two are the same in every k-block.
  u64 origin;
  i32 to_spare;
  u32 shift;
  u32 index = 0;
};
