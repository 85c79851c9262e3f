//! One operation with its buffers, ready to be launched and checked.

pub mod cast;
pub mod exchange;
pub mod gemm;
pub mod hadamard;
pub mod moe;
mod narrow;
pub mod padding;
pub mod router;
pub mod serve;
mod shifted;
pub mod transpose;

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use fusewire_core::cudarc::driver::{CudaStream, DevicePtr};
use fusewire_core::{DeviceTensor, HostTensor, Shape, Shaped, Tensor, TensorMut};
use fusewire_testkit::compare::Verdict;
use fusewire_testkit::{device_normal, download_block};

use crate::workloads::Workload;

/// The stream that jobs live on.
pub type Stream = Arc<CudaStream>;
/// An input that several jobs may read.
pub type Input = Arc<DeviceTensor>;

/// An operation with its buffers.
pub trait Job {
    /// Enqueues it, with every helper kernel that it needs.
    fn launch(&mut self, stream: &Stream) -> fusewire_core::Result<()>;

    /// Holds its outputs against the CPU reference. Large ones are sampled, always with the last row.
    fn check(&self, stream: &Stream) -> Result<()>;

    /// The bytes that a layer keeps besides its inputs and outputs.
    fn activation_bytes(&self) -> Option<usize> {
        None
    }
}

/// Our ways of running `workload`, by the names that results give them. The first is what a caller gets by default.
pub fn backends(workload: &Workload) -> &'static [&'static str] {
    match workload.op.as_str() {
        _ if workload.format.is_some() => &["fusewire"],
        "pad" | "unpad" if workload.is_routed() => &["fusewire", "fusewire-list"],
        "fprop" | "dgrad" | "wgrad" if cfg!(feature = "cutlass") && workload.is_aligned() => {
            &["fusewire", "fusewire-portable", "fusewire-cutlass"]
        }
        _ if workload.is_served() => &["fusewire", "fusewire-invariant"],
        _ if workload.is_gemm() => &["fusewire", "fusewire-portable"],
        _ => &["fusewire"],
    }
}

/// Sets up `workload` on fresh random data.
pub fn build(stream: &Stream, workload: &Workload, backend: &str) -> Result<Box<dyn Job>> {
    match workload.op.as_str() {
        "pad" | "unpad" => padding::build(stream, workload, backend == "fusewire-list"),
        "transpose" => transpose::build(stream, workload),
        "router" | "router_grouped" => router::build(stream, workload),
        "multi_cast_transpose" => cast::build_list(stream, workload),
        "cast_transpose"
        | "dbias"
        | "dbias_dgelu"
        | "dswiglu"
        | "current_scaling"
        | "block_1x128"
        | "block_128x128"
        | "pad_then_block_1x128" => cast::build(stream, workload),
        "rht16_columns" | "rht16_amax" | "nvfp4_rht" | "fwht" => hadamard::build(stream, workload),
        _ if workload.is_exchange() => exchange::build(stream, workload),
        _ if workload.is_layer() => Ok(Box::new(moe::Step::new(stream, workload)?)),
        _ if workload.is_served() => {
            Ok(Box::new(serve::Serve::new(stream, workload, backend == "fusewire-invariant")?))
        }
        "fprop" | "dgrad" | "wgrad" if let Some(format) = workload.format => {
            narrow::build(stream, workload, format)
        }
        _ if workload.is_gemm() => gemm::build(stream, workload, backend),
        op => bail!("Fusewire has no operation \"{op}\""),
    }
}

/// Standard normal BF16 values.
pub fn normal(stream: &Stream, rows: usize, cols: usize) -> Result<Input> {
    Ok(Arc::new(device_normal(stream, rows, cols)?))
}

/// Up to 128 rows of one group, as kernels tile them.
#[derive(Clone, Debug)]
struct Band {
    group: usize,
    rows: Range<usize>,
    /// Where it starts once groups are padded to multiples of 128.
    padded_start: usize,
}

fn bands(sizes: &[usize]) -> Vec<Band> {
    let (mut bands, mut start) = (Vec::new(), 0);
    for (group, &size) in sizes.iter().enumerate() {
        for top in (start..start + size).step_by(128) {
            bands.push(Band {
                group,
                rows: top..(top + 128).min(start + size),
                padded_start: 128 * bands.len(),
            });
        }
        start += size;
    }
    bands
}

/// About `count` indices below `len`, spread evenly, with the first and the last.
fn sample(len: usize, count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> =
        (0..count).filter(|_| len > 0).map(|i| i * (len - 1) / (count - 1)).collect();
    indices.dedup();
    indices
}

fn rows_of(stream: &Stream, tensor: &DeviceTensor, rows: Range<usize>) -> Result<HostTensor> {
    Ok(download_block(stream, tensor, rows, 0..tensor.shape().cols)?)
}

fn judged(verdict: Verdict, place: impl std::fmt::Debug) -> Result<()> {
    verdict.map_err(|difference| anyhow!("{place:?}: {difference}"))
}

/// Describes a tensor without borrowing it, so that a job can own both a list and its tensors.
///
/// # Safety
/// The result must not be used after the tensor is dropped, nor on another stream.
unsafe fn detached(stream: &Stream, tensor: &DeviceTensor) -> fusewire_core::Result<Tensor<'static>> {
    let shape @ Shape { cols, .. } = tensor.shape();
    // SAFETY: the caller's promise.
    unsafe { Tensor::from_raw(tensor.bytes().device_ptr(stream).0, shape, cols) }
}

/// [`detached`], for an output.
///
/// # Safety
/// As for [`detached`], and there is only one such descriptor of the tensor.
unsafe fn detached_mut(stream: &Stream, tensor: &DeviceTensor) -> fusewire_core::Result<TensorMut<'static>> {
    let shape @ Shape { cols, .. } = tensor.shape();
    // SAFETY: the caller's promise.
    unsafe { TensorMut::from_raw(tensor.bytes().device_ptr(stream).0, shape, cols) }
}
