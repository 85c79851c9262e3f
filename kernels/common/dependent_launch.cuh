// The two halves of `await_earlier_kernels`, for kernels that know what the one before them writes. They need sm_90.
#pragma once
#include "common/base.cuh"

// Waits until the kernel before this one has ended. Some thread of every block must, or this kernel could end first.
DEVICE void await_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The next kernel may start once every block has said so, or has ended.
DEVICE void release_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }
