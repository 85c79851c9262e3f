// Finding which group or tensor a piece of work belongs to, with no table and no earlier kernel.
// A warp reads 32 sizes at a time, one in each lane, so all its lanes must call these together.
#pragma once
#include "common/base.cuh"

struct Groups {
  const i32* offsets;  // count + 1 of them, not trusted
  u32* fault;
  u32 count;
  u32 rows;  // of the buffer

  DEVICE void raise_fault() const { *fault = 1; }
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
    const i32 start = groups.offsets[min(group, groups.count)], end = groups.offsets[min(group + 1, groups.count)];
    own = {u32(start), u32(end) - u32(start)};
    if (__any_sync(ALL_LANES, start < reached || end < start || end > i32(groups.rows))) {
      groups.raise_fault();
      const i32 mended_start = min(warp_scan(max(start, reached), Greatest{}), i32(groups.rows));
      const i32 mended_end = min(max(end, mended_start), i32(groups.rows));
      own = {u32(mended_start), u32(mended_end - mended_start)};
    }
    reached = from_lane(own.start + own.rows, WARP - 1);
    return own;
  }

  // One of the 32 groups that were read last.
  DEVICE Span span(u32 group) const { return {from_lane(own.start, group % WARP), from_lane(own.rows, group % WARP)}; }

 private:
  const Groups& groups;
  Span own;
  i32 reached = 0;
};

// Lets the grid's first warp read every offset, so that a fault is seen even where no work lies.
DEVICE void check_offsets(const Groups& groups) {
  if (blockIdx.x != 0 || warp_id() != 0) return;
  GroupReader reader(groups);
  for (u32 first = 0; first <= groups.count; first += WARP) reader.read(first + lane_id());
}

// An item that a cursor stopped at, and the units of work that it has.
struct Found {
  u32 index, first_unit, units;
};

// Walks forward over `count` items whose units of work are numbered end to end. Every lane calls
// `measure(index)` for the units of one item, which must be 0 past the last.
template <class Measure> class Cursor {
 public:
  DEVICE Cursor(u32 count, Measure measure) : count(count), measure(measure) { measure_window(); }

  // Finds the item that has `unit`, if any does. Units must be sought in rising order.
  DEVICE bool seek(u32 unit, Found& found) {
    while (unit - before >= window_units) {
      if (!next_window()) return false;
    }
    const Found candidate = own();
    found = pick(candidate, __popc(__ballot_sync(ALL_LANES, candidate.first_unit + candidate.units <= unit)));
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
    first += WARP;
    before += window_units;
    measure_window();
    return true;
  }

 private:
  DEVICE void measure_window() {
    units = measure(first + lane_id());
    window_units = warp_sum(units);
  }

  DEVICE Found pick(const Found& own, u32 lane) const {
    return {first + lane, from_lane(own.first_unit, lane), from_lane(own.units, lane)};
  }

  u32 count;
  Measure measure;
  u32 first = 0, before = 0, units, window_units;
};
