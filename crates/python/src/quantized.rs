//! Python's `Quantized` as the crates' `Quantized`.

use fusewire_core::{DType, Direction, Grouping, HostTensor, Layout, Part, Quantized, Rule, Scaling, Shape};
use fusewire_core::{Tensor, TensorMut};
use pyo3::prelude::*;

use crate::argument::Argument;
use crate::error::{Result, named};
use crate::operation::Operation;
use crate::torch::{Element, Object};

const SCALINGS: &[(&str, Scaling)] = &[
    ("per_tensor", Scaling::PerTensor),
    ("1x128", Scaling::Block1x128),
    ("128x128", Scaling::Block128x128),
    ("mxfp8", Scaling::Mxfp8),
    ("mxfp8_swizzled", Scaling::Mxfp8Swizzled),
    ("nvfp4", Scaling::Nvfp4),
    ("nvfp4_swizzled", Scaling::Nvfp4Swizzled),
];

/// The layout of a matrix or a stack of `shape`. A matrix may be split into `groups`.
fn layout(scaling: &str, dtype: &Object<'_>, shape: &[usize], groups: Option<usize>) -> Result<Layout> {
    let scaling = named("scaling", scaling, SCALINGS)?;
    let dtype = match Element::of("dtype", dtype)? {
        _ if scaling.is_nvfp4() => DType::E2M1,
        Element::Float(dtype @ (DType::E4M3 | DType::E5M2)) => dtype,
        _ => {
            return Err(invalid(
                "dtype",
                Rule::DType,
                format!("is {dtype}, but {scaling:?} scales need FP8"),
            ));
        }
    };
    let (rows, cols, grouping) = match (shape, groups) {
        (&[rows, cols], _) => (rows, cols, groups.map_or(Grouping::Whole, Grouping::Routed)),
        (&[count, rows, cols], None) => (count.saturating_mul(rows), cols, Grouping::Stacked(count)),
        _ => {
            let problem = format!("is {shape:?}, but must be a matrix, or a stack of them with no offsets");
            return Err(invalid("x", Rule::Shape, problem));
        }
    };
    Ok(Layout::grouped(Shape::new(dtype, rows, cols), scaling, grouping)?)
}

fn invalid(argument: &'static str, rule: Rule, problem: String) -> crate::error::Error {
    fusewire_core::Error::invalid(argument, rule, problem).into()
}

/// The codes, the scales and any amaxes of one direction.
fn part_shapes(layout: Layout, direction: Direction) -> impl Iterator<Item = Shape> {
    [layout.data_shape(direction), layout.scale_shape(direction)].into_iter().chain(layout.amax_shape())
}

/// The rows, columns and dtype of each tensor in one direction of a `Quantized`.
#[pyfunction]
pub fn quantized_shapes<'py>(
    scaling: &str,
    dtype: Object<'py>,
    shape: Vec<usize>,
    groups: Option<usize>,
    columnwise: bool,
) -> Result<Vec<(usize, usize, Py<PyAny>)>> {
    let direction = if columnwise { Direction::Columnwise } else { Direction::Rowwise };
    let describe = |shape: Shape| {
        let element = Element::holding(shape.dtype);
        Ok((shape.rows, shape.row_bytes() / element.bytes(), element.dtype(dtype.py())?.clone().unbind()))
    };
    part_shapes(layout(scaling, &dtype, &shape, groups)?, direction).map(describe).collect()
}

/// The fields of `fusewire.Quantized`.
#[derive(FromPyObject)]
pub struct PyQuantized<'py> {
    scaling: String,
    dtype: Object<'py>,
    shape: Vec<usize>,
    rowwise: Vec<Object<'py>>,
    columnwise: Vec<Object<'py>>,
    pub offsets: Option<Object<'py>>,
}

/// A quantized tensor as an argument.
pub struct Codes {
    pub layout: Layout,
    directions: Vec<Direction>,
    /// The tensors of each direction in turn.
    parts: Vec<Argument>,
}

impl Codes {
    pub fn new(operation: &Operation<'_, '_>, name: &'static str, given: &PyQuantized<'_>) -> Result<Self> {
        let groups = given.offsets.as_ref().map(|offsets| offsets.len()).transpose()?;
        let layout =
            layout(&given.scaling, &given.dtype, &given.shape, groups.map(|len| len.saturating_sub(1)))?;
        let mut codes = Self { layout, directions: Vec::new(), parts: Vec::new() };
        for (&direction, tensors) in Direction::BOTH.iter().zip([&given.rowwise, &given.columnwise]) {
            let (len, needed) = (tensors.len(), part_shapes(layout, direction).count());
            if len == 0 {
                continue;
            }
            if len != needed {
                return Err(invalid(
                    name,
                    Rule::Value,
                    format!("has {len} {direction:?} tensors, but needs {needed}"),
                ));
            }
            codes.directions.push(direction);
            for (tensor, shape) in tensors.iter().zip(part_shapes(layout, direction)) {
                codes.parts.push(operation.dense_input(name, tensor)?.holding(shape)?);
            }
        }
        Ok(codes)
    }

    /// Rowwise, unless it has only columnwise data.
    pub fn first_direction(&self) -> Direction {
        self.directions.first().copied().unwrap_or(Direction::Rowwise)
    }

    pub fn view(&self) -> fusewire_core::Result<Quantized<Tensor<'_>>> {
        let mut parts = self.parts.iter();
        Quantized::from_fn(self.layout, &self.directions, |_| parts.next().expect(COUNTED).tensor())
    }

    pub fn view_mut(&mut self) -> fusewire_core::Result<Quantized<TensorMut<'_>>> {
        let mut parts = self.parts.iter_mut();
        Quantized::from_fn(self.layout, &self.directions, |_| parts.next().expect(COUNTED).tensor_mut())
    }

    pub fn read(&self) -> fusewire_core::Result<Quantized<HostTensor>> {
        let mut parts = self.parts.iter();
        Quantized::from_fn(self.layout, &self.directions, |_| parts.next().expect(COUNTED).read())
    }

    /// Gives `cast` zeros to overwrite, and keeps what it leaves.
    pub fn write(
        &mut self,
        cast: impl FnOnce(&mut Quantized<HostTensor>) -> fusewire_core::Result<()>,
    ) -> fusewire_core::Result<()> {
        let mut host =
            Quantized::from_fn(self.layout, &self.directions, |shape| Ok(HostTensor::zeros(shape)))?;
        cast(&mut host)?;
        let written = self.directions.iter().filter_map(|&direction| host.part(direction));
        let tensors = written
            .flat_map(|Part { data, scale_inv, amax, .. }| [data].into_iter().chain(scale_inv).chain(amax));
        self.parts.iter_mut().zip(tensors).try_for_each(|(part, tensor)| part.write(tensor))
    }
}

const COUNTED: &str = "each direction has all its tensors";
