// The row of each (token, choice) pair. A routing can lie in the caller's memory, so the rows are not trusted.
#pragma once
#include "common/base.cuh"

struct ChoiceRows {
  const u32* rows;
  u32* fault;  // if there is a flag
  u32 count;   // of rows, which a routing has one of for each pair
  u32 top_k;

  // A row as it is stored, or NONE past the token's last choice. Checking is a step apart, so that loads can be in flight.
  DEVICE u32 fetch(u32 token, u32 choice) const { return choice < top_k ? rows[token * top_k + choice] : NONE; }

  // NONE stands for a choice with no expert here. Any other row past the last becomes NONE too, and raises the flag.
  DEVICE u32 checked(u32 row) const {
    if (row >= count && row != NONE && fault) *fault = 1;
    return row < count ? row : NONE;
  }
};
