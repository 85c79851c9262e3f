//! Tensors whose row counts the host knows: one, or a list.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Matrix, Work};
use fusewire_core::{DType, List, Result, Shape, Shaped, Tensor, TensorMut, ensure};

use crate::config::{Config, Cut, Mode, Params};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Resize {
    Pad,
    Unpad,
}

/// Copies `x` to the first rows of `out` and zeroes the rest of `out`.
pub fn pad(stream: &CudaStream, x: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
    resize(stream, Resize::Pad, x, out)
}

/// Fills `out` with the first rows of `x`.
pub fn unpad(stream: &CudaStream, x: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
    resize(stream, Resize::Unpad, x, out)
}

/// [`pad`] for each pair of tensors, in one launch. All have one element type.
pub fn pad_list(stream: &CudaStream, x: &List<Tensor<'_>>, out: &mut List<TensorMut<'_>>) -> Result<()> {
    resize_list(stream, Resize::Pad, x, out)
}

/// [`unpad`] for each pair of tensors, in one launch. All have one element type.
pub fn unpad_list(stream: &CudaStream, x: &List<Tensor<'_>>, out: &mut List<TensorMut<'_>>) -> Result<()> {
    resize_list(stream, Resize::Unpad, x, out)
}

/// `index` is the pair's place in its lists.
#[inline]
pub(crate) fn check(resize: Resize, index: Option<usize>, x: Shape, out: Shape) -> Result<()> {
    let problem = |rule: &str| {
        let place = index.map(|index| format!("tensor {index} ")).unwrap_or_default();
        format!("{place}is {out} and x is {x}, but {rule}")
    };
    ensure!(out.dtype == x.dtype, DType, "out", "{}", problem("values are never converted"));
    ensure!(out.cols == x.cols, Shape, "out", "{}", problem("columns are never padded"));
    match resize {
        Resize::Pad => ensure!(out.rows >= x.rows, Shape, "out", "{}", problem("padding cannot drop rows")),
        Resize::Unpad => {
            ensure!(out.rows <= x.rows, Shape, "out", "{}", problem("unpadding cannot add rows"))
        }
    }
    Ok(())
}

fn resize(stream: &CudaStream, resize: Resize, x: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
    let shape = out.shape();
    check(resize, None, x.shape(), shape)?;
    let mut call = Call::new(stream)?;
    let (source, target) = (call.read("x", x)?, call.write("out", out)?);
    let cut = Cut::of([(&source, shape.row_bytes()), (&target, shape.row_bytes())], 1);
    let params = Params {
        source,
        target,
        element_bits: shape.dtype.bits() as u32,
        is_flat: cut.is_flat.into(),
        ..Params::default()
    };
    let function = call.load(Config { mode: Mode::Tensor, chunking: cut.chunking })?;
    // SAFETY: the rows are equally wide, and the kernel stays below the row count of each side.
    unsafe { call.launch(function, cut.chunks(target.rows, shape.row_bytes()), &params) }
}

fn resize_list(
    stream: &CudaStream,
    resize: Resize,
    x: &List<Tensor<'_>>,
    out: &mut List<TensorMut<'_>>,
) -> Result<()> {
    let (count, outputs) = (x.items().len(), out.items().len());
    ensure!(outputs == count, Shape, "out", "has {outputs} tensors, but x has {count}");
    let dtype = x.items().first().map_or(DType::F32, |first| first.shape().dtype);
    for (index, (x, out)) in x.items().iter().zip(out.items()).enumerate() {
        let x = x.shape();
        ensure!(x.dtype == dtype, DType, "x", "tensor {index} is {x}, but a list has one type: {dtype}");
        check(resize, Some(index), x, out.shape())?;
    }
    let mut call = Call::new(stream)?;
    let (sources, targets) = (call.read_list("x", x)?, call.write_list("out", out)?);
    let row_bytes = |matrix: &Matrix| dtype.bytes(matrix.cols as usize);
    let cut = Cut::of(sources.records.iter().chain(targets.records).map(|m| (m, row_bytes(m))), count as u32);
    let chunks = targets.records.iter().map(|target| cut.chunks(target.rows, row_bytes(target))).sum();
    let params = Params {
        sources: sources.address,
        targets: targets.address,
        tensors: count as u32,
        extent: chunks as u32,
        is_flat: cut.is_flat.into(),
        element_bits: dtype.bits() as u32,
        ..Params::default()
    };
    let function = call.load(Config { mode: Mode::List, chunking: cut.chunking })?;
    let blocks = Work::exactly(chunks, params.tensors).blocks(call.device());
    // SAFETY: as in `resize`, for every pair, and both tables have `count` records.
    unsafe { call.launch(function, blocks, &params) }
}
