// Finding the group or tensor that a unit of work belongs to, with no workspace and no earlier kernel.
//
// Units are numbered end to end, so their owners follow from a prefix sum of all sizes. A block takes that
// sum once, with all its threads, and keeps checkpoints of it in shared memory. A search then walks from
// the nearest one. The more groups there are, the more units the host gives each block (`lookup.rs`), so
// the sum's share of the time stays the same.
#pragma once
#include "common/groups.cuh"

// The checkpoints of `count` items, evenly spaced. A kernel has at most one set.
class Checkpoints {
 public:
  // All threads must call it. `measure(index)` gives the units of one item, and 0 past the last. If it gives
  // NONE for any, every walk starts at the first item.
  template <class Measure> DEVICE Checkpoints(u32 count, Measure measure) : count(count) {
    if (count <= FEW) return;
    const bool is_sound = !__syncthreads_or(sum_stretches(measure));
    if (warp_id() == 0) scan_stretches(is_sound ? ((count - 1) >> spacing_shift()) + 1 : 0);
    __syncthreads();
  }

  // The last checkpoint for which `is_early(checkpoint)` holds, or else the first. They must come before the others.
  template <class IsEarly> DEVICE Checkpoint last_where(IsEarly is_early) const {
    if (!exist()) return {};
    const auto last_of = [&](u32 first, u32 step, u32 candidates) {
      const Checkpoint own = at(first + lane_id() % candidates * step);
      const bool is_passed = lane_id() < candidates && own.first_unit != NONE && is_early(own);
      return first + (__popc(__ballot_sync(ALL_LANES, is_passed) | 1) - 1) * step;
    };
    return at(last_of(last_of(0, ENTRIES / WARP, WARP), 1, ENTRIES / WARP));
  }

  DEVICE Checkpoint before_unit(u32 unit) const {
    return last_where([&](Checkpoint checkpoint) { return checkpoint.first_unit <= unit; });
  }

  DEVICE Checkpoint before_item(u32 index) const { return exist() ? at(index >> spacing_shift()) : Checkpoint{}; }

  // Whether there are any: the items are many, and none measured NONE.
  DEVICE bool exist() const { return count > FEW && table().total != NONE; }

  // Narrows a bound on the units of all items, where their number is known.
  DEVICE u32 units_within(u32 bound) const { return count <= FEW ? bound : min(table().total, bound); }

 private:
  // So few items are walked sooner than summed.
  static constexpr u32 FEW = 128;
  static constexpr u32 ENTRIES_SHIFT = 8, ENTRIES = 1 << ENTRIES_SHIFT;

  // One lane's part of the table.
  struct alignas(16) Share {
    u32 entries[ENTRIES / WARP];
  };

  struct Table {
    Share shares[WARP];
    u32 total;

    DEVICE u32& operator[](u32 entry) { return reinterpret_cast<u32*>(shares)[entry]; }
  };

  static DEVICE Table& table() {
    __shared__ Table table;
    return table;
  }

  // A stretch of 2^shift items, and at least 32, lies between two checkpoints.
  DEVICE u32 spacing_shift() const { return max(32 - __clz(count - 1) - i32(ENTRIES_SHIFT), 5); }

  DEVICE Checkpoint at(u32 entry) const { return {entry << spacing_shift(), table()[entry]}; }

  // Leaves the units of each stretch in its entry. Returns whether this thread met a NONE.
  template <class Measure> DEVICE bool sum_stretches(Measure measure) const {
    constexpr u32 IN_FLIGHT = 4;
    const u32 shift = spacing_shift();
    bool met_none = false;
    NO_UNROLL for (u32 first = warp_id() * IN_FLIGHT; first << shift < count; first += THREADS / WARP * IN_FLIGHT) {
      u32 sums[IN_FLIGHT] = {};
      NO_UNROLL for (u32 item = lane_id(); item >> shift == 0; item += WARP) {
        UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) {
          const u32 units = measure((first + i << shift) + item);
          met_none |= units == NONE;
          sums[i] += units;
        }
      }
      UNROLL for (u32 i = 0; i < IN_FLIGHT; ++i) table()[first + i] = warp_sum(sums[i]);
    }
    return met_none;
  }

  // Turns the first `stretches` entries into the units before each. The rest become NONE.
  static DEVICE void scan_stretches(u32 stretches) {
    Share share = table().shares[lane_id()];
    const auto is_used = [&](u32 i) { return lane_id() * (ENTRIES / WARP) + i < stretches; };
    u32 own = 0;
    UNROLL for (u32 i = 0; i < ENTRIES / WARP; ++i) {
      const u32 units = is_used(i) ? share.entries[i] : 0;
      share.entries[i] = own;
      own += units;
    }
    const u32 through = warp_scan(own, Plus{});
    UNROLL for (u32 i = 0; i < ENTRIES / WARP; ++i) share.entries[i] =
        is_used(i) ? share.entries[i] + through - own : NONE;
    table().shares[lane_id()] = share;
    if (lane_id() == WARP - 1) table().total = stretches ? through : NONE;
  }

  u32 count;
};

// The lookup of `count` items, where `measure(index)` gives the units of each, and 0 past the last.
template <class Measure> class ListLookup : public Checkpoints {
 public:
  DEVICE ListLookup(u32 count, Measure measure) : Checkpoints(count, measure), count(count), measure(measure) {}

  // The item that has `unit`, which must exist.
  DEVICE Found find(u32 unit) const {
    Found found{};
    Cursor(count, measure, before_unit(unit)).seek(unit, found);
    return found;
  }

 private:
  u32 count;
  Measure measure;
};

// The lookup of groups, where `units_of(rows)` gives the units of each. It raises the flag on bad offsets. Mending
// them takes a walk from the first group, so they are slow.
template <class UnitsOf> class GroupLookup : public Checkpoints {
 public:
  DEVICE GroupLookup(const Groups& groups, UnitsOf units_of)
      : Checkpoints(groups.count,
                    [&](u32 group) {
                      const u32 rows = groups.unmended_rows(group);
                      return rows == NONE ? NONE : units_of(rows);
                    }),
        groups(groups),
        units_of(units_of) {
    check_offsets(groups);
  }

  // The checkpoint before a row of the buffer.
  DEVICE Checkpoint before_row(u32 row) const {
    return last_where([&](Checkpoint checkpoint) { return u32(groups.offset(checkpoint.index)) <= row; });
  }

  // A cursor whose `items().span(index)` gives the rows of the group that it stopped at.
  DEVICE auto cursor(Checkpoint start) const {
    return Cursor(groups.count, Measure{GroupReader(groups), units_of}, start);
  }

 private:
  struct Measure : GroupReader {
    UnitsOf units_of;

    DEVICE u32 operator()(u32 group) { return units_of(read(group).rows); }
  };

  const Groups& groups;
  UnitsOf units_of;
};

// Calls `work(unit)` for this block's share of `units`. Neighbouring blocks get neighbouring units.
template <class Work> DEVICE void for_each_unit(u32 units, Work work) {
  NO_UNROLL for (u32 unit = blockIdx.x; unit < units; unit += gridDim.x) work(unit);
}
