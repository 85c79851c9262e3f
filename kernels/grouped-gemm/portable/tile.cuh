// The shape of a tile, and which part of it each warp has.
#pragma once
#include "common/tiling.cuh"
#include "grouped-gemm/problem.cuh"

// A k-block is multiplied in steps, each of which reads every fragment once.
constexpr u32 BLOCK_K = PROMOTES ? 128 : 64, STEPS = 4;

// A fragment is a strip of 16 lines. Partial sums double the accumulators, so twice the warps share them.
constexpr u32 STRIP = 16, WARP_ROWS = PROMOTES ? 32 : 64, WARP_COLS = 64;
constexpr u32 WARPS = THREADS / WARP, WARPS_ACROSS = TILE / WARP_COLS;
static_assert(WARPS == TILE / WARP_ROWS * WARPS_ACROSS);

DEVICE u32 warp_row() { return warp_id() / WARPS_ACROSS * WARP_ROWS; }
DEVICE u32 warp_col() { return warp_id() % WARPS_ACROSS * WARP_COLS; }

// Rows are on the tensor core's M side. Each strip of them has the accumulators of all the warp's columns.
constexpr u32 ROW_STRIPS = WARP_ROWS / STRIP, COL_STRIPS = WARP_COLS / STRIP, STRIP_ACCUMULATORS = WARP_COLS / 2;
using Accumulators = float[ROW_STRIPS][STRIP_ACCUMULATORS];
