// Walking over groups or tensors in order. A warp reads 32 sizes at a time, one in each lane, so all
// its lanes must call these together. `lookup.cuh` starts such a walk near its goal.
#pragma once
#include "common/base.cuh"

struct Groups {
  const i32* offsets;  // count + 1 of them, not trusted
  u32* fault;
  u32 count;
  u32 rows;  // of the buffer

  DEVICE void raise_fault() const { *fault = 1; }

  // Past the last group, offsets repeat.
  DEVICE i32 offset(u32 index) const { return offsets[min(index, count)]; }

  // The rows of a group, or NONE if its own two offsets are bad. No offset needs mending unless some group's are.
  DEVICE u32 unmended_rows(u32 group) const {
    const u32 start = offset(group), end = offset(group + 1);
    return start <= end && end <= rows ? end - start : NONE;
  }
};

// The rows of one group.
struct Span {
  u32 start, rows;
};

// Reads the groups in order, 32 at a time. An offset is raised to the largest before it and clamped
// to the buffer, so whatever the offsets are, spans are disjoint and in bounds.
class GroupReader {
 public:
  DEVICE explicit GroupReader(const Groups& groups) : groups(groups) {}

  // Each lane passes the next group. Those past the last are empty.
  DEVICE Span read(u32 group) {
    const i32 start = groups.offset(group), end = groups.offset(group + 1);
    own = {u32(start), u32(end) - u32(start)};
    if (__any_sync(ALL_LANES, start < reached || end < start || end > i32(groups.rows))) {
      groups.raise_fault();
      const i32 mended_start = min(warp_scan(max(start, reached), Greatest{}), i32(groups.rows));
      const i32 mended_end = min(max(end, mended_start), i32(groups.rows));
      own = {u32(mended_start), u32(mended_end - mended_start)};
    }
    reached = from_lane(own_end(), WARP - 1);
    return own;
  }

  // Where this lane's group of the last 32 ends.
  DEVICE u32 own_end() const { return own.start + own.rows; }

  // One of the 32 groups that were read last.
  DEVICE Span span(u32 group) const { return {from_lane(own.start, group % WARP), from_lane(own.rows, group % WARP)}; }

 private:
  const Groups& groups;
  Span own;
  i32 reached = 0;
};

// Shares the offsets among the first warps of all blocks, so that a fault is seen even where no work lies.
DEVICE void check_offsets(const Groups& groups) {
  if (warp_id() != 0) return;
  NO_UNROLL for (u64 group = u64(blockIdx.x) * WARP + lane_id(); group <= groups.count;
                 group += u64(gridDim.x) * WARP) {
    if (groups.unmended_rows(group) == NONE) groups.raise_fault();
  }
}

// The rows of all groups together, once the offsets are mended. All threads of the block must call it.
template <u32 BLOCK> DEVICE Span covered_rows(const Groups& groups) {
  __shared__ u32 of_warp[BLOCK / WARP];
  i32 largest = 0;
  for (u32 index = threadIdx.x; index <= groups.count; index += BLOCK) largest = max(largest, groups.offset(index));
  of_warp[warp_id()] = warp_max(largest);
  __syncthreads();
  const u32 end = min(warp_max(of_warp[lane_id() % (BLOCK / WARP)]), groups.rows);
  const u32 start = min(u32(max(groups.offset(0), 0)), end);
  return {start, end - start};
}

// Where a cursor can start: an item whose index is a multiple of 32, and the units before it.
struct Checkpoint {
  u32 index, first_unit;
};

// An item that a cursor stopped at, and the units of work that it has.
struct Found {
  u32 index, first_unit, units;
};

// Walks forward over `count` items whose units of work are numbered end to end. Every lane calls
// `measure(index)` for the units of one item, which must be 0 past the last.
template <class Measure> class Cursor {
 public:
  DEVICE Cursor(u32 count, Measure measure, Checkpoint start = {}) : count(count), measure(measure) { move_to(start); }

  // Leaves out the items before a checkpoint, if it lies ahead.
  DEVICE void skip_to(Checkpoint checkpoint) {
    if (checkpoint.index > first) move_to(checkpoint);
  }

  // Finds the item that has `unit`, if any does. Units must be sought in rising order.
  DEVICE bool seek(u32 unit, Found& found) {
    while (unit - before >= window_units) {
      if (!next_window()) return false;
    }
    const Found candidate = own();
    found = pick(candidate, __popc(__ballot_sync(ALL_LANES, candidate.first_unit + candidate.units <= unit)));
    return true;
  }

  // Finds the first item from the current 32 on in whose lane `is_wanted()` holds, if there is one.
  template <class IsWanted> DEVICE bool seek_where(IsWanted is_wanted, Found& found) {
    u32 lanes;
    while (!(lanes = __ballot_sync(ALL_LANES, is_wanted()))) {
      if (!next_window()) return false;
    }
    found = pick(own(), __ffs(lanes) - 1);
    return true;
  }

  // Finds an item by its index. Indices must be sought in rising order.
  DEVICE Found at(u32 index) {
    while (index - first >= WARP && next_window()) {
    }
    return pick(own(), index % WARP);
  }

  // This lane's item among the current 32.
  DEVICE Found own() const { return {first + lane_id(), before + warp_scan(units, Plus{}) - units, units}; }

  DEVICE bool next_window() {
    if (first + WARP >= count) return false;
    move_to({first + WARP, before + window_units});
    return true;
  }

  // Whether no item among the current 32 has units after those of `item`.
  DEVICE bool ends_at(const Found& item) const { return item.first_unit + item.units == before + window_units; }

  DEVICE const Measure& items() const { return measure; }

 private:
  DEVICE void move_to(Checkpoint window) {
    first = window.index;
    before = window.first_unit;
    units = measure(first + lane_id());
    window_units = warp_sum(units);
  }

  DEVICE Found pick(const Found& own, u32 lane) const {
    return {first + lane, from_lane(own.first_unit, lane), from_lane(own.units, lane)};
  }

  u32 count;
  Measure measure;
  u32 first, before, units, window_units;
};
