//! `fusewire._native`: the crates' operations on PyTorch's tensors. It links neither PyTorch nor CUDA.
//!
//! Python allocates the outputs. Each function here turns its tensors into `Argument`s through
//! an `Operation`, which then runs the kernels for CUDA tensors and the references for CPU
//! tensors. `fusewire/_native.pyi` has the signatures.

#![cfg(feature = "module")]

mod activation;
mod argument;
mod casts;
mod error;
mod exchange;
mod experts;
mod gemm;
mod hadamard;
mod layer;
mod offsets;
mod operand;
mod operation;
mod padding;
mod quantized;
mod router;
mod routing;
mod torch;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::activation::units;
    #[pymodule_export]
    use crate::casts::{cast_fp8, cast_nvfp4, dequantize, transpose};
    #[pymodule_export]
    use crate::exchange::Exchange;
    #[pymodule_export]
    use crate::gemm::{grouped_dbias, grouped_gemm, grouped_wgrad};
    #[pymodule_export]
    use crate::hadamard::{fwht, rht};
    #[pymodule_export]
    use crate::layer::{experts_backward, experts_forward, experts_inference, experts_up_wgrad, saved_lens};
    #[pymodule_export]
    use crate::padding::{pad_groups, padded_capacity, unpad_groups};
    #[pymodule_export]
    use crate::quantized::quantized_shapes;
    #[pymodule_export]
    use crate::router::{route, route_backward};
    #[pymodule_export]
    use crate::routing::{combine, dispatch, sort_choices};
}
