// The gates, or their gradients: one value for each (token, choice) pair. They are too few to be worth a variant
// of a kernel for each type.
#pragma once
#include "common/formats.cuh"

struct Gates {
  enum class Type : u64 { F32, F16, BF16 };

  Matrix matrix;  // [tokens, top_k]
  Type dtype;

  DEVICE u32 pairs() const { return matrix.rows * matrix.cols; }
  DEVICE u32 token_of(u32 pair) const { return pair / matrix.cols; }

  DEVICE float load(u32 pair) const {
    const u8* row = matrix.row(token_of(pair));
    if (dtype == Type::F32) return load_element<F32>(row, pair % matrix.cols);
    if (dtype == Type::F16) return load_element<F16>(row, pair % matrix.cols);
    return load_element<BF16>(row, pair % matrix.cols);
  }

  DEVICE void store(u32 pair, float value) const {
    u8* row = matrix.row(token_of(pair));
    if (dtype == Type::F32) return store_element<F32>(row, pair % matrix.cols, value);
    if (dtype == Type::F16) return store_element<F16>(row, pair % matrix.cols, value);
    store_element<BF16>(row, pair % matrix.cols, value);
  }
};
