//! `fusewire-grouped-gemm`. Python has checked the shapes, and spare rows of every output are zeros.

use fusewire_core::kernel::group_ranges;
use fusewire_core::reference::dequantize_as_stored;
use fusewire_core::{DType, Direction, Grouping, HostTensor, Layout, Quantized, Scaling, Shape, Shaped};
use fusewire_grouped_gemm::reference::Product;
use fusewire_grouped_gemm::{GroupedGemm, Pass, expansion_workspace_len};
use fusewire_padding::zero_spare_rows;
use fusewire_transpose::reference::{dbias, transpose};
use fusewire_transpose::{Cast, dbias_workspace_len};
use pyo3::prelude::*;

use crate::argument::{Argument, optional};
use crate::error::Result;
use crate::offsets::Offsets;
use crate::operand::{Input, PyOperand};
use crate::operation::{Operation, Place};
use crate::torch::Object;

/// `x wᵀ + bias` for each group, or with `dgrad`, `x w`.
#[pyfunction]
pub fn grouped_gemm(
    x: PyOperand<'_>,
    weight: PyOperand<'_>,
    offsets: Object<'_>,
    bias: Option<Object<'_>>,
    options: (bool, bool, usize),
    out: Object<'_>,
) -> Result<()> {
    let (operation, (transposed, dgrad, sm_budget)) = (Operation::on("x", &out)?, options);
    let (x, weight) = (Input::new(&operation, "x", &x)?, Input::new(&operation, "weight", &weight)?);
    let (offsets, bias) = (Offsets::new(&operation, &offsets)?, operation.optional_input("bias", &bias)?);
    let (mut out, mut workspace) =
        (operation.output("out", &out)?, workspace(&operation, &x, Direction::Rowwise)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let (groups, bias) = (offsets.groups(stream)?, optional(&bias, Argument::tensor)?);
            let (x, weight) = (x.operand()?, weight.operand()?);
            let gemm = if dgrad { GroupedGemm::dgrad(x, weight) } else { GroupedGemm::forward(x, weight) };
            let gemm = bias.into_iter().fold(gemm.groups(&groups).transposed(transposed), GroupedGemm::bias);
            gemm.sm_budget(sm_budget).workspace(workspace.buffer_mut()?).run(stream, out.tensor_mut()?)?;
            zero_spare_rows(stream, &groups, out.tensor_mut()?)
        }
        Place::Cpu => {
            let (sizes, bias) = (offsets.sizes(out.rows())?, optional(&bias, Argument::read)?);
            let (x, weight) = (x.values(Some(&sizes))?, weight.values(None)?);
            let pass = if dgrad == transposed { Pass::Forward } else { Pass::Dgrad };
            let mut all = HostTensor::zeros(out.shape()?);
            for (group, rows) in group_ranges(&sizes, x.shape().rows)?.into_iter().enumerate() {
                let height = weight.shape().rows / sizes.len();
                let own = weight.rows(group * height..(group + 1) * height);
                let mut product = Product::new(pass, &x.rows(rows.clone()), &own)?;
                if let Some(bias) = &bias {
                    product = product.bias(&Vec::from_iter(bias.rows(group..group + 1).values()))?;
                }
                all.row_bytes_mut(rows).copy_from_slice(product.rounded(out.shape()?.dtype).bytes());
            }
            out.write(&all)
        }
    })
}

/// `aᵀ b` for each group.
#[pyfunction]
pub fn grouped_wgrad(
    a: PyOperand<'_>,
    b: PyOperand<'_>,
    offsets: Object<'_>,
    sm_budget: usize,
    out: Object<'_>,
) -> Result<()> {
    let operation = Operation::on("weight", &out)?;
    let (a, b) = (Input::new(&operation, "dy", &a)?, Input::new(&operation, "x", &b)?);
    let (offsets, mut out) = (Offsets::new(&operation, &offsets)?, operation.output("out", &out)?);
    let mut workspace = workspace(&operation, &a, Direction::Columnwise)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.groups(stream)?;
            let gemm = GroupedGemm::wgrad(a.operand()?, b.operand()?).groups(&groups).sm_budget(sm_budget);
            gemm.workspace(workspace.buffer_mut()?).run(stream, out.tensor_mut()?)
        }
        Place::Cpu => {
            let (shape, mut bytes) = (out.shape()?, Vec::new());
            for (a, b) in by_group(&a, &offsets)?.iter().zip(&by_group(&b, &offsets)?) {
                bytes.extend(Product::new(Pass::Wgrad, a, b)?.rounded(shape.dtype).bytes());
            }
            out.write(&HostTensor::from_bytes(shape, bytes)?)
        }
    })
}

/// Where a product's first input is expanded, if it is NVFP4.
fn workspace(operation: &Operation<'_, '_>, first: &Input, direction: Direction) -> Result<Argument> {
    operation.scratch::<u8>(match first {
        Input::Cast(codes) if codes.layout.scaling().is_nvfp4() => {
            expansion_workspace_len(codes.layout, direction)
        }
        _ => 0,
    })
}

/// The rows of each group as a wgrad reads them. Codes keep their padding, which a Hadamard transform has filled.
fn by_group(input: &Input, offsets: &Offsets) -> fusewire_core::Result<Vec<HostTensor>> {
    let (values, sizes) = match input {
        Input::Cast(codes) => {
            let sizes = offsets.sizes(codes.layout.shape().rows)?;
            let stored =
                dequantize_as_stored(&codes.read()?, Direction::Columnwise, Some(&sizes), DType::F32)?;
            (transpose(&stored)?, sizes.iter().map(|size| size.next_multiple_of(128)).collect())
        }
        _ => {
            let values = input.values(None)?;
            let sizes = offsets.sizes(values.shape().rows)?;
            (values, sizes)
        }
    };
    Ok(group_ranges(&sizes, values.shape().rows)?.into_iter().map(|rows| values.rows(rows)).collect())
}

/// The column sums of each group.
#[pyfunction]
pub fn grouped_dbias(dy: Object<'_>, offsets: Object<'_>, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("dy", &dy)?;
    let (dy, offsets) = (operation.input("dy", &dy)?, Offsets::new(&operation, &offsets)?);
    // A cast with no direction gives only the sums.
    let codes = Shape { dtype: DType::E4M3, ..dy.shape()? };
    let layout = Layout::grouped(codes, Scaling::PerTensor, Grouping::Routed(offsets.count()))?;
    let (mut out, mut workspace) =
        (operation.output("out", &out)?, operation.scratch::<f32>(dbias_workspace_len(&layout))?);
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.groups(stream)?;
            let cast =
                Cast::new(dy.tensor()?).groups(&groups).dbias(out.tensor_mut()?, workspace.buffer_mut()?);
            cast.run(stream, Quantized::new(layout))
        }
        Place::Cpu => out.write(&dbias(&dy.read()?, &offsets.sizes(dy.rows())?, out.shape()?.dtype)?),
    })
}
