// The host side of one CUTLASS instance, which it exports under the name ENTRY.
//
// A call is two launches: `plan` fills a table in the workspace, and CUTLASS's persistent kernel
// walks it. The host never learns a group's size, so both can be captured in a graph. The CUDA
// runtime works in the context that is current on the thread, which the caller has seen to.
#include "grouped-gemm/cutlass/kernel.cuh"
#include "grouped-gemm/cutlass/plan.cuh"

struct Launch {
  Product product;
  u64 workspace;
  cudaStream_t stream;
  u32 multiprocessors;
};
static_assert(sizeof(Launch) == 200);

// `load` and `launch` return null, or what went wrong.
struct Entry {
  u64 (*workspace_bytes)(u32 groups, u32 multiprocessors);
  const char* (*load)();
  const char* (*launch)(const Launch*);
};
static_assert(sizeof(Entry) == 24);

namespace {

using instance::Kernel;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;

// The table, and after it the TMA descriptors that each block of CUTLASS rewrites as it changes group.
struct Workspace {
  Table<Kernel> table;
  Gemm::Arguments arguments{};
  void* descriptors;

  Workspace(Arena& arena, u32 groups, u32 multiprocessors) : table(arena, groups) {
    arguments.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
    arguments.problem_shape = {int(groups), table.extents, nullptr};
    arguments.mainloop = {table.r.addresses, table.r.strides, table.c.addresses, table.c.strides};
    arguments.epilogue.ptr_C = const_cast<const Kernel::ElementC**>(table.out.addresses);
    arguments.epilogue.ptr_D = table.out.addresses;
    arguments.epilogue.dC = arguments.epilogue.dD = table.out.strides;
    arguments.hw_info.sm_count = multiprocessors;
    descriptors = arena.take<u8>(Gemm::get_workspace_size(arguments));
  }
};

// Enough for a workspace that starts anywhere.
u64 workspace_bytes(u32 groups, u32 multiprocessors) {
  Arena arena{0};
  Workspace(arena, groups, multiprocessors);
  return arena.end + Arena::ALIGNMENT - 1;
}

const char* failure(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

const char* failure(cutlass::Status status) {
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}

// Asking for a kernel's attributes loads it.
const char* load() {
  cudaFuncAttributes attributes;
  if (const char* error = failure(cudaFuncGetAttributes(&attributes, plan<Kernel>))) return error;
  return failure(cudaFuncGetAttributes(&attributes, cutlass::device_kernel<Kernel>));
}

const char* launch(const Launch* call) {
  const Product& product = call->product;
  Arena arena{call->workspace};
  Workspace workspace(arena, product.groups.count, call->multiprocessors);
  workspace.arguments.epilogue.thread.alpha = 1;
  workspace.arguments.epilogue.thread.beta = product.accumulate;

  Gemm gemm;
  const cutlass::Status status = gemm.initialize(workspace.arguments, workspace.descriptors, call->stream);
  if (const char* error = failure(status)) return error;

  // The failure of an earlier call would be taken for this one's.
  cudaGetLastError();
  plan<Kernel><<<call->multiprocessors, PLAN_WARPS * WARP, 0, call->stream>>>(product, workspace.table);
  if (const char* error = failure(cudaGetLastError())) return error;
  return failure(gemm.run(call->stream));
}

}  // namespace

extern "C" const Entry ENTRY = {workspace_bytes, load, launch};
