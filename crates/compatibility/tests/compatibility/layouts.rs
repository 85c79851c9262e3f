//! Layout format 1. The file has every scheme under every grouping, cast from [`source`] by the CPU references.
//!
//! A tensor is named `<scaling>.<grouping>.<direction>.<buffer>`, and holds the bytes of its rows. The buffer
//! `values_sha256` is the hash of what the others dequantized to, in F32.

use fusewire_hadamard::reference::Nvfp4Cast;
use fusewire_testkit::compare::{self, Judge};
use fusewire_transpose::reference::{Quantize, amax, dequantize};
use fusewire_transpose::*;
use safetensors::SafeTensors;
use sha2::{Digest, Sha256};

const FILE: &[u8] = include_bytes!("../../fixtures/layouts-1.safetensors");
const ROUTING: &[usize] = &[130, 0, 5];

/// Each has more than one tile of rows, and the whole tensor has more than one of columns too.
fn layouts() -> impl Iterator<Item = Layout> {
    use Scaling::*;
    let schemes = [PerTensor, Block1x128, Block128x128, Mxfp8, Mxfp8Swizzled, Nvfp4, Nvfp4Swizzled];
    let groupings =
        [(Grouping::Whole, 130, 131), (Grouping::Stacked(2), 260, 19), (Grouping::Routed(3), 135, 19)];
    schemes.into_iter().flat_map(move |scaling| {
        let dtype = if scaling.is_nvfp4() { DType::E2M1 } else { DType::E4M3 };
        groupings.map(|(grouping, rows, cols)| {
            Layout::grouped(Shape::new(dtype, rows, cols), scaling, grouping).unwrap()
        })
    })
}

fn routing(layout: Layout) -> Option<&'static [usize]> {
    matches!(layout.grouping(), Grouping::Routed(_)).then_some(ROUTING)
}

/// Magnitudes change along both axes, so that a scale in the wrong place changes the values.
fn source(shape: Shape) -> HostTensor {
    HostTensor::from_fn(Shape { dtype: DType::BF16, ..shape }, |row, col| {
        let exponent = row % 3 + row / 16 % 7 + col % 2 + col / 16 % 5;
        (((row * 37 + col * 11) % 61) as f32 - 30.0) * (1 << exponent) as f32 / 1024.0
    })
}

fn cast(layout: Layout) -> Result<Quantized<HostTensor>> {
    let (x, count) = (source(layout.shape()), layout.group_count());
    let mut out = Quantized::from_fn(layout, Direction::BOTH, |shape| Ok(HostTensor::zeros(shape)))?;
    if layout.scaling().is_nvfp4() {
        let cast = Nvfp4Cast::new(&x);
        routing(layout).map_or(cast, |sizes| cast.groups(sizes)).run(&mut out)?;
    } else {
        let amaxes = amax(&x, routing(layout).unwrap_or(&vec![x.shape().rows / count; count]))?;
        let cast = Quantize::new(&x, DType::BF16);
        let cast = if layout.scaling() == Scaling::PerTensor { cast.scale_from_amax(&amaxes) } else { cast };
        routing(layout).map_or(cast, |sizes| cast.groups(sizes)).run(&mut out)?;
    }
    Ok(out)
}

fn name(layout: Layout, direction: Direction, buffer: &str) -> String {
    format!("{:?}.{:?}.{direction:?}.{buffer}", layout.scaling(), layout.grouping())
}

fn values_sha256(x: &Quantized<HostTensor>, direction: Direction) -> Vec<u8> {
    Sha256::digest(dequantize(x, direction, routing(x.layout()), DType::F32).unwrap().bytes()).to_vec()
}

fn open(file: &SafeTensors, layout: Layout) -> Result<Quantized<HostTensor>> {
    Direction::BOTH.iter().try_fold(Quantized::new(layout), |tensor, &direction| {
        let read = |buffer, shape: Shape| {
            let stored = file.tensor(&name(layout, direction, buffer)).unwrap();
            assert_eq!(
                stored.shape(),
                [shape.rows, shape.row_bytes()],
                "{}",
                name(layout, direction, buffer)
            );
            HostTensor::from_bytes(shape, stored.data().to_vec())
        };
        let mut part = Part::new(read("data", layout.data_shape(direction))?)
            .with_scale_inv(read("scale_inv", layout.scale_shape(direction))?);
        if let Some(shape) = layout.amax_shape() {
            part = part.with_amax(read("amax", shape)?);
        }
        tensor.with(direction, part)
    })
}

#[test]
fn stored_tensors_dequantize_to_the_same_values() {
    let file = SafeTensors::deserialize(FILE).unwrap();
    for layout in layouts() {
        let stored = open(&file, layout).unwrap();
        for &direction in Direction::BOTH {
            let name = name(layout, direction, "values_sha256");
            assert_eq!(values_sha256(&stored, direction), file.tensor(&name).unwrap().data(), "{name}");
        }
    }
}

#[test]
fn casts_still_write_the_stored_bytes() {
    let file = SafeTensors::deserialize(FILE).unwrap();
    for layout in layouts() {
        compare::same_quantized(&cast(layout).unwrap(), &open(&file, layout).unwrap()).in_case(layout);
    }
}
