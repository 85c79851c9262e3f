//! An input of a product, in any of its forms.

use fusewire_core::reference::dequantize;
use fusewire_core::{DType, HostTensor, Result, Shape, Shaped, StoredWeights, Tensor, ensure};
use fusewire_grouped_gemm::Operand;
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::error;
use crate::operation::Operation;
use crate::quantized::{Codes, PyQuantized};
use crate::torch::{Element, Object};

/// `Operand` in `_operands.py`.
#[derive(FromPyObject)]
pub enum PyOperand<'py> {
    /// A tensor and its scales, which only a checkpoint's weights have.
    Scaled(Object<'py>, Option<Object<'py>>, Option<Object<'py>>),
    Cast(PyQuantized<'py>),
}

#[expect(clippy::large_enum_variant, reason = "a call has a few, and a box would be one more allocation")]
pub enum Input {
    Plain(Argument),
    Cast(Codes),
    Stored(Stored),
}

impl Input {
    pub fn new(
        operation: &Operation<'_, '_>,
        name: &'static str,
        given: &PyOperand<'_>,
    ) -> error::Result<Self> {
        let (tensor, scales, tensor_scales) = match given {
            PyOperand::Cast(quantized) => return Ok(Self::Cast(Codes::new(operation, name, quantized)?)),
            PyOperand::Scaled(tensor, scales, tensor_scales) => {
                (operation.input(name, tensor)?, scales, tensor_scales)
            }
        };
        let Some(scales) = scales else { return Ok(Self::Plain(tensor)) };
        let tensor_scales = operation.optional_input("tensor_scales", tensor_scales)?;
        Ok(Self::Stored(Stored::new(tensor, operation.input("scales", scales)?, tensor_scales)?))
    }

    pub fn operand(&self) -> Result<Operand<'_>> {
        Ok(match self {
            Self::Plain(tensor) => tensor.tensor()?.into(),
            Self::Cast(codes) => codes.view()?.into(),
            Self::Stored(stored) => stored.weights::<Tensor<'_>>(Argument::tensor)?.into(),
        })
    }

    /// The values that it stands for, for a reference. `sizes` are the groups of routed codes.
    pub fn values(&self, sizes: Option<&[usize]>) -> Result<HostTensor> {
        match self {
            Self::Plain(tensor) => tensor.read(),
            Self::Cast(codes) => dequantize(&codes.read()?, codes.first_direction(), sizes, DType::F32),
            Self::Stored(stored) => Ok(stored.weights(Argument::read)?.dequantize()),
        }
    }
}

/// `fusewire.StoredWeights`. Its format follows from its types and shapes.
pub struct Stored {
    codes: Argument,
    scales: Argument,
    tensor_scales: Option<Argument>,
}

impl Stored {
    fn new(mut codes: Argument, mut scales: Argument, tensor_scales: Option<Argument>) -> Result<Self> {
        if codes.element() == Element::U8 {
            let shape = Shape::new(DType::E2M1, codes.rows(), 2 * codes.cols());
            codes = codes.holding(shape)?;
        } else {
            ensure!(
                tensor_scales.is_none(),
                Value,
                "tensor_scales",
                "belong to NVFP4, but the codes are {codes}"
            );
        }
        if scales.element() == Element::U8 {
            let dtype = if tensor_scales.is_some() { DType::E4M3 } else { DType::E8M0 };
            let shape = Shape::new(dtype, scales.rows(), scales.cols());
            scales = scales.holding(shape)?;
        }
        Ok(Self { codes, scales, tensor_scales })
    }

    fn weights<'a, T: Shaped>(&'a self, get: impl Fn(&'a Argument) -> Result<T>) -> Result<StoredWeights<T>> {
        let (codes, scales, matrices) = (get(&self.codes)?, get(&self.scales)?, self.scales.matrices());
        let Shape { rows, cols, .. } = scales.shape();
        match &self.tensor_scales {
            Some(tensor_scales) => StoredWeights::nvfp4(codes, scales, get(tensor_scales)?),
            None if codes.shape().dtype == DType::E2M1 => StoredWeights::mxfp4(codes, scales),
            None if (rows, cols) == (matrices, 1) => StoredWeights::fp8_tensors(codes, scales),
            None if (rows, cols) == (codes.shape().rows, 1) => StoredWeights::fp8_rows(codes, scales),
            None => StoredWeights::fp8_blocks(codes, scales, matrices),
        }
    }
}
