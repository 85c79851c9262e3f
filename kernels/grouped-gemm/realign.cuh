// Filling a box from rows that start at any element, which neither TMA nor cp.async can do.
//
// A row's 128 bytes lie in nine aligned chunks. Eight are copied to the row's place and the ninth to a spare one, so
// loads in flight take no registers. Once they have landed, each lane shifts one row into place.
#pragma once
#include "common/unaligned.cuh"
#include "grouped-gemm/source.cuh"

// What 32 rows need until they are in place.
struct Spares {
  uint4 chunks[WARP];
  u8 shifts[WARP];
};

// 32 rows of a box, which one warp fills. All its lanes call everything together.
template <class Traits> class UnalignedRows {
  static constexpr u32 CHUNK = 16, CHUNKS = BOX_BYTES / CHUNK, AT_ONCE = WARP / CHUNKS;

 public:
  // The rows are the `half`-th 32 of `boxes`.
  DEVICE UnalignedRows(Box* boxes, Spares* spares, u32 half)
      : rows(shared_address(boxes) + half * WARP * BOX_BYTES), spares(spares[half]) {}

  // Starts the copies of the source's rows from `first` and its columns from `col`, with zeros outside it. `index` is
  // `index_of(first + lane)` if it is Gathered.
  DEVICE void copy(const Source<Traits>& source, u32 first, u32 index, u32 col) {
    const u32 own = Traits::GATHERED ? source.gathered_row(first + lane_id(), index) : first + lane_id();
    const auto row_at = [&](u32 place) { return Traits::GATHERED ? from_lane(own, place) : first + place; };
    const auto exists = [&](u32 row) { return Traits::GATHERED ? row != NONE : source.has_row(row); };
    const u32 team = lane_id() / CHUNKS, chunk = lane_id() % CHUNKS, bytes = source.bytes_from(col, BOX_BYTES + CHUNK);
    const u8* own_start = source.address(own, col);
    const u32 shift = exists(own) ? shift_of(own_start) : 0;
    spares.shifts[lane_id()] = shift;

    if (col >= CHUNK && bytes == BOX_BYTES + CHUNK) {
      // All nine chunks lie inside the rows.
      const u8* next = source.address(first + team, col) + chunk * CHUNK;
      UNROLL for (u32 place = 0; place < WARP; place += AT_ONCE) {
        const u32 row = row_at(team + place);
        const u8* address = Traits::GATHERED ? source.address(row, col) + chunk * CHUNK : next;
        // The swizzle repeats every eight rows.
        uint4* target = &at(team + place % 8, chunk) + place / 8 * 8 * CHUNKS;
        copy_async_or_zero(*target, aligned(address), exists(row));
        next += AT_ONCE * source.pitch();
      }
      copy_async_or_zero(spare(), aligned(own_start) + BOX_BYTES, shift != 0);
    } else {
      NO_UNROLL for (u32 place = team; place < WARP; place += AT_ONCE) {
        const u32 row = row_at(place);
        copy_at_edge(at(place, chunk), source, source.address(row, col), chunk, exists(row) ? bytes : 0);
      }
      copy_at_edge(spare(), source, own_start, CHUNKS, shift != 0 ? bytes : 0);
    }
  }

  // Follows once the copies of all lanes have landed.
  DEVICE void realign() {
    // The compiler cannot move a load past a store to the same row.
    constexpr u32 AHEAD = 3;
    const u32 shift = spares.shifts[lane_id()];
    if (shift == 0) return;
    uint4 raw[CHUNKS + 1];
    UNROLL for (u32 chunk = 0; chunk < CHUNKS + AHEAD; ++chunk) {
      if (chunk <= CHUNKS) raw[chunk] = chunk < CHUNKS ? at(lane_id(), chunk) : spare();
      if (chunk < AHEAD) continue;
      const u32 done = chunk - AHEAD;
      at(lane_id(), done) = Unaligned<CHUNK, Source<Traits>::ELEMENT_BYTES>{shift, {raw[done], raw[done + 1]}}.value();
    }
  }

 private:
  static DEVICE u32 shift_of(const u8* address) { return reinterpret_cast<u64>(address) % CHUNK; }
  static DEVICE const u8* aligned(const u8* address) {
    return reinterpret_cast<const u8*>(reinterpret_cast<u64>(address) / CHUNK * CHUNK);
  }

  // Copies the `chunk`-th aligned chunk around the `bytes` from `start`, and reads nothing outside the buffer.
  static DEVICE void copy_at_edge(uint4& target, const Source<Traits>& source, const u8* start, u32 chunk, u32 bytes) {
    const u8* address = aligned(start) + chunk * CHUNK;
    const u32 count = bytes ? left_of(shift_of(start) + bytes, chunk * CHUNK, CHUNK) : 0;
    if (address >= source.buffer() || count == 0) return copy_async(target, address, count);
    target = {};
    NO_UNROLL for (u32 byte = shift_of(start); byte < count; ++byte) {
      reinterpret_cast<u8*>(&target)[byte] = load<u8>(address + byte);
    }
  }

  // The swizzle comes last, or the compiler would keep every chunk's offset in a register of its own.
  DEVICE uint4& at(u32 row, u32 chunk) {
    return *static_cast<uint4*>(__cvta_shared_to_generic(rows + row * BOX_BYTES + row % 8 * CHUNK ^ chunk * CHUNK));
  }

  DEVICE uint4& spare() { return spares.chunks[lane_id()]; }

  const u32 rows;  // in shared memory
  Spares& spares;
};
