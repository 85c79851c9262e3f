// The CUTLASS kernel of one instance, which CAPABILITY, PASS, INPUT and OUTPUT choose.
// CUTLASS's A, B, M, N and K are R, C, rows, cols and depth of problem.cuh.
#pragma once
#include <cutlass/cutlass.h>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace instance {

using BF16 = cutlass::bfloat16_t;
using F16 = cutlass::half_t;
using F32 = float;

using cute::Int;
using cute::Shape;
using cutlass::layout::ColumnMajor;
using cutlass::layout::RowMajor;

// CUTLASS sees B as depth by cols. A pointer to a layout gives each group a stride of its own.
template <class A, class B> struct Layouts {
  using R = A*;
  using C = B*;
  using Out = RowMajor*;
};
using Forward = Layouts<RowMajor, ColumnMajor>;
using Dgrad = Layouts<RowMajor, RowMajor>;
using Wgrad = Layouts<ColumnMajor, RowMajor>;

template <int> struct Schedules;

template <> struct Schedules<90> {
  using Arch = cutlass::arch::Sm90;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecializedCooperative;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecializedCooperative;
};

template <> struct Schedules<100> {
  using Arch = cutlass::arch::Sm100;
  using Mainloop = cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100;
  using Epilogue = cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm;
};

using Own = Schedules<CAPABILITY>;
using Tile = Shape<Int<128>, Int<256>, Int<64>>;
// Along the columns, so that a ragged group is rounded up to 128 rows and not to 256.
using Cluster = Shape<Int<1>, Int<2>, Int<1>>;
using TensorCores = cutlass::arch::OpClassTensorOp;
template <class T> constexpr int CHUNK = 16 / sizeof(T);

// The output is also the source that beta scales, so one kernel both overwrites and accumulates.
// With a beta of 0 the source is not read.
// clang-format off
using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    Own::Arch, TensorCores, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, F32, F32,
    OUTPUT, PASS::Out, CHUNK<OUTPUT>,
    OUTPUT, PASS::Out, CHUNK<OUTPUT>,
    Own::Epilogue>::CollectiveOp;

using Stages = cutlass::gemm::collective::StageCountAutoCarveout<sizeof(Epilogue::SharedStorage)>;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    Own::Arch, TensorCores,
    INPUT, PASS::R, CHUNK<INPUT>,
    INPUT, PASS::C, CHUNK<INPUT>,
    F32, Tile, Cluster, Stages, Own::Mainloop>::CollectiveOp;
// clang-format on

using Problems = cutlass::gemm::GroupProblemShape<Shape<int, int, int>>;
using Kernel = cutlass::gemm::kernel::GemmUniversal<Problems, Mainloop, Epilogue>;

}  // namespace instance
