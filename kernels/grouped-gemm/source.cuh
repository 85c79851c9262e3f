// An operand as the loaders see it that copy with cp.async.
#pragma once
#include "common/memory.cuh"
#include "grouped-gemm/problem.cuh"

// One group's operand as it lies in memory: its rows are lines if it is K-major, and steps along K if not.
template <class Traits> class Source {
 public:
  static constexpr u32 ELEMENT_BYTES = Traits::Type::BITS / 8;

  // Lines from `end_line` on are not wanted.
  DEVICE Source(const Params& p, const Operand& operand, const Problem& problem, u32 end_line)
      : groups(p.groups),
        operand(operand),
        start(problem.start),
        matrix(operand.matrix<Traits::STORAGE, Traits>(problem)) {
    matrix.rows = Traits::K_MAJOR ? end_line : problem.k;
    matrix.cols = Traits::K_MAJOR ? problem.k : end_line;
  }

  DEVICE u32 rows() const { return matrix.rows; }
  DEVICE u32 cols() const { return matrix.cols; }
  DEVICE bool has_row(u32 row) const { return row < matrix.rows; }

  // Starts loading where a row of a Gathered operand lies, for `gathered_row`.
  DEVICE u32 index_of(u32 row) const { return has_row(row) ? operand.index(start + row) : NONE; }

  // The row of the buffer that stands for `row`, or NONE for zeros.
  DEVICE u32 gathered_row(u32 row, u32 index) const { return has_row(row) ? operand.checked(groups, index) : NONE; }

  // Rows may be counted from before the first.
  DEVICE const u8* address(i32 row, u32 col) const {
    return matrix.data + row * pitch() + u64(col) * Traits::Type::BITS / 8;
  }
  DEVICE u64 pitch() const { return matrix.pitch; }

  // How many rows there are from `row` on, in column `col`.
  DEVICE u32 rows_from(u32 row, u32 col) const { return col < matrix.cols && has_row(row) ? matrix.rows - row : 0; }

  // How many elements `row` has from `col` on, up to `most`.
  DEVICE u32 elements_from(u32 row, u32 col, u32 most) const {
    return has_row(row) ? left_of(matrix.cols, col, most) : 0;
  }

  // How many bytes a row has from `col` on, up to `most`.
  DEVICE u32 bytes_from(u32 col, u32 most) const {
    return left_of(matrix.cols, col, most / ELEMENT_BYTES) * ELEMENT_BYTES;
  }

  // Nothing before this address may be read.
  DEVICE const u8* buffer() const { return Traits::LISTED ? matrix.data : operand.side.data.data; }

 private:
  const Groups& groups;
  const Operand& operand;
  const u32 start;
  Matrix matrix;
};
