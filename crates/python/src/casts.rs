//! `fusewire-transpose`, and the NVFP4 cast.

use fusewire_core::{DType, Dequantize, Shaped, ensure};
use fusewire_hadamard::Nvfp4Cast;
use fusewire_padding::zero_spare_rows;
use fusewire_transpose::{Cast, Scaling, Transpose, reference};
use pyo3::prelude::*;

use crate::argument::{Argument, optional};
use crate::error::Result;
use crate::offsets::Offsets;
use crate::operation::{Operation, Place};
use crate::quantized::{Codes, PyQuantized};
use crate::torch::Object;

#[pyfunction]
pub fn transpose(x: Object<'_>, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let (x, mut out) = (operation.input("x", &x)?, operation.output("out", &out)?);
    operation.run(|place| match place {
        Place::Gpu(stream) => Transpose::new(x.tensor()?).run(stream, out.tensor_mut()?),
        Place::Cpu => out.write(&reference::transpose(&x.read()?)?),
    })
}

/// The arguments that every cast has.
struct Arguments {
    x: Argument,
    offsets: Option<Offsets>,
    out: Codes,
}

impl Arguments {
    fn new(operation: &Operation<'_, '_>, x: &Object<'_>, out: &PyQuantized<'_>) -> Result<Self> {
        let offsets = offsets_of(operation, out)?;
        Ok(Self { x: operation.input("x", x)?, offsets, out: Codes::new(operation, "out", out)? })
    }
}

fn offsets_of(operation: &Operation<'_, '_>, quantized: &PyQuantized<'_>) -> Result<Option<Offsets>> {
    quantized.offsets.as_ref().map(|offsets| Offsets::new(operation, offsets)).transpose()
}

/// A per-tensor scale comes from the amax of this very tensor or group.
#[pyfunction]
pub fn cast_fp8(x: Object<'_>, out: PyQuantized<'_>, propagate_infinity: bool) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let Arguments { x, offsets, mut out } = Arguments::new(&operation, &x, &out)?;
    let (layout, per_tensor) = (out.layout, out.layout.scaling() == Scaling::PerTensor);
    let mut amax = per_tensor.then(|| operation.scratch::<f32>(layout.group_count())).transpose()?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.as_ref().map(|offsets| offsets.groups(stream)).transpose()?;
            let mut cast = Cast::new(x.tensor()?).propagate_infinity(propagate_infinity);
            if let Some(amax) = &mut amax {
                cast = cast.current_scaling(amax.buffer_mut()?);
            }
            groups.iter().fold(cast, Cast::groups).run(stream, out.view_mut()?)
        }
        Place::Cpu => {
            let (values, sizes) = (x.read()?, sizes_of(&offsets, x.rows())?);
            values.shape().must_hold("x", DType::WIDE)?;
            let rows =
                Vec::from_iter(layout.group_rows(sizes.as_deref())?.iter().map(ExactSizeIterator::len));
            let amax = per_tensor.then(|| reference::amax(&values, &rows)).transpose()?;
            let cast = reference::Quantize::new(&values, values.shape().dtype)
                .propagate_infinity(propagate_infinity);
            let cast = amax.iter().fold(cast, |cast, amax| cast.scale_from_amax(amax));
            out.write(|out| sizes.iter().fold(cast, |cast, sizes| cast.groups(sizes)).run(out))
        }
    })
}

/// The same options on the kernel's builder and on the reference's.
macro_rules! nvfp4_options {
    ($cast:expr, $groups:expr, $signs:expr, $square_blocks:expr, $seed:expr) => {{
        let mut cast = $cast;
        if let Some(groups) = &$groups {
            cast = cast.groups(groups);
        }
        if let Some(signs) = $signs {
            cast = cast.rht(signs);
        }
        if let Some(seed) = $seed {
            cast = cast.stochastic(seed);
        }
        if $square_blocks { cast.square_blocks() } else { cast }
    }};
}

#[pyfunction]
pub fn cast_nvfp4(
    x: Object<'_>,
    out: PyQuantized<'_>,
    rht_signs: Option<u16>,
    square_blocks: bool,
    seed: Option<Object<'_>>,
) -> Result<()> {
    let operation = Operation::on("x", &x)?;
    let Arguments { x, offsets, mut out } = Arguments::new(&operation, &x, &out)?;
    let seed = operation.optional_input("seed", &seed)?;
    seed.iter().try_for_each(check_seed)?;
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.as_ref().map(|offsets| offsets.groups(stream)).transpose()?;
            let seed = optional(&seed, Argument::buffer::<u64>)?;
            nvfp4_options!(Nvfp4Cast::new(x.tensor()?), groups, rht_signs, square_blocks, seed)
                .run(stream, out.view_mut()?)
        }
        Place::Cpu => {
            let (values, sizes, seed) =
                (x.read()?, sizes_of(&offsets, x.rows())?, optional(&seed, state_of)?);
            let cast = fusewire_hadamard::reference::Nvfp4Cast::new(&values);
            out.write(|out| nvfp4_options!(cast, sizes, rht_signs, square_blocks, seed).run(out))
        }
    })
}

fn check_seed(seed: &Argument) -> fusewire_core::Result<()> {
    ensure!(seed.len() >= 2, Shape, "seed", "is {seed}, but needs 2 elements");
    Ok(())
}

fn state_of(seed: &Argument) -> fusewire_core::Result<[u64; 2]> {
    seed.to_vec().map(|words| [words[0], words[1]])
}

fn sizes_of(offsets: &Option<Offsets>, rows: usize) -> fusewire_core::Result<Option<Vec<usize>>> {
    offsets.as_ref().map(|offsets| offsets.sizes(rows)).transpose()
}

/// Reads the rowwise part, or the columnwise one if there is no other.
#[pyfunction]
pub fn dequantize(x: PyQuantized<'_>, out: Object<'_>) -> Result<()> {
    let operation = Operation::on("out", &out)?;
    let (offsets, x) = (offsets_of(&operation, &x)?, Codes::new(&operation, "x", &x)?);
    let (mut out, direction) = (operation.output("out", &out)?, x.first_direction());
    operation.run(|place| match place {
        Place::Gpu(stream) => {
            let groups = offsets.as_ref().map(|offsets| offsets.groups(stream)).transpose()?;
            let dequantize = groups.iter().fold(Dequantize::new(x.view()?, direction), Dequantize::groups);
            dequantize.run(stream, out.tensor_mut()?)?;
            groups.map_or(Ok(()), |groups| zero_spare_rows(stream, &groups, out.tensor_mut()?))
        }
        Place::Cpu => {
            let sizes = sizes_of(&offsets, x.layout.shape().rows)?;
            out.write(&reference::dequantize(&x.read()?, direction, sizes.as_deref(), out.shape()?.dtype)?)
        }
    })
}
