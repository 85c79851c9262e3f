// Gates, biases and their gradients. They are too few to be worth a variant of a kernel for each type.
#pragma once
#include "common/formats.cuh"

struct WideMatrix {
  enum class Type : u64 { F32, F16, BF16 };

  Matrix matrix;
  Type dtype;

  DEVICE float at(u32 row, u32 col) const {
    if (dtype == Type::F32) return load_element<F32>(matrix.row(row), col);
    if (dtype == Type::F16) return load_element<F16>(matrix.row(row), col);
    return load_element<BF16>(matrix.row(row), col);
  }

  DEVICE void store_at(u32 row, u32 col, float value) const {
    if (dtype == Type::F32) return store_element<F32>(matrix.row(row), col, value);
    if (dtype == Type::F16) return store_element<F16>(matrix.row(row), col, value);
    store_element<BF16>(matrix.row(row), col, value);
  }
};

// [tokens, top_k]: one value for each (token, choice) pair.
struct Gates : WideMatrix {
  DEVICE u32 pairs() const { return matrix.rows * matrix.cols; }
  DEVICE u32 token_of(u32 pair) const { return pair / matrix.cols; }
  DEVICE float load(u32 pair) const { return at(token_of(pair), pair % matrix.cols); }
  DEVICE void store(u32 pair, float value) const { store_at(token_of(pair), pair % matrix.cols, value); }
};
