//! Casts of one tensor against the reference.

use fusewire_core::kernel::cover_pairs;
use fusewire_core::{constants, variants};
use fusewire_testkit::compare::{self, Judge};
use fusewire_testkit::*;
use fusewire_transpose::*;
use rayon::prelude::*;

use crate::fixture;
use crate::properties::{nonlinearities, special_blocks};
use crate::recipe::{Recipe, Scale};

const DIRECTIONS: [&[Direction]; 3] = [&[Direction::Rowwise], &[Direction::Columnwise], Direction::BOTH];

#[test]
#[ignore = "needs a GPU"]
fn the_fixture_matches() {
    [fixture::per_tensor_casts, fixture::fused_gradients, fixture::block_casts].par_iter().for_each(|part| {
        let stream = gpu();
        part(&|recipe, x, dy| recipe.on_gpu(&stream, x, dy));
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_16_bit_value_converts_like_the_reference() {
    let codes: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_le_bytes).collect();
    let outputs = [DType::FP8, DType::WIDE].concat();
    let pairs: Vec<_> =
        outputs.iter().flat_map(|&output| [(DType::BF16, output), (DType::F16, output)]).collect();
    pairs.par_iter().for_each(|&(input, output)| {
        let x = HostTensor::from_bytes(Shape::new(input, 256, 256), codes.clone()).unwrap();
        // A scale that is no power of two fills the F32 mantissa before the rounding.
        for scale in [Scale::One, Scale::Given(0.731)] {
            Recipe { scale, ..Recipe::new(output, Scaling::PerTensor) }.check(&gpu(), &x);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_scheme_at_every_shape_and_placement() {
    Recipe::schemes(DType::E4M3).par_iter().for_each(|recipe| {
        cases::SHAPES.par_iter().for_each(|&(rows, cols)| {
            let (stream, x) = (gpu(), normal(Shape::new(DType::BF16, rows, cols), 1));
            for placement in Placement::ALL {
                Recipe { placement, dbias: true, ..recipe.clone() }.check(&stream, &x);
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn large_wide_and_tall_tensors() {
    [(256, 65536), (65536, 128)].par_iter().for_each(|&(rows, cols)| {
        let x = normal(Shape::new(DType::BF16, rows, cols), 2);
        Recipe::schemes(DType::E4M3)
            .into_par_iter()
            .for_each(|recipe| drop(Recipe { dbias: true, ..recipe }.check(&gpu(), &x)));
    });
}

/// Each output type meets every direction, aligned and not, under one of the three input types.
#[test]
#[ignore = "needs a GPU"]
fn every_pair_of_types_in_every_direction() {
    struct Case {
        input: usize,
        output: usize,
        shape: usize,
    }
    let outputs = [DType::FP8, DType::WIDE].concat();
    let cases = variants!(Case { input: &[0, 1, 2], output: &[0, 1, 2, 3, 4], shape: &[0, 1] });
    cases.into_par_iter().for_each(|Case { input, output, shape }| {
        let (rows, cols) = [(144, 272), (303, 301)][shape];
        let directions = DIRECTIONS[(input + output + shape) % 3];
        Recipe { directions, ..Recipe::new(outputs[output], Scaling::PerTensor) }
            .check(&gpu(), &normal(Shape::new(DType::WIDE[input], rows, cols), 3));
    });
}

/// A nonlinearity in one pass, and the input that it is tested on.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Fusion {
    nonlinearity: Option<Nonlinearity>,
    backward: bool,
    input: Shape,
}

impl Fusion {
    /// Types and shapes take turns.
    fn all() -> Vec<Self> {
        const SHAPES: [(usize, usize); 5] = [(65, 96), (303, 300), (150, 400), (43, 86), (260, 512)];
        let passes = nonlinearities().into_iter().flat_map(|f| [(Some(f), false), (Some(f), true)]);
        let fusion = |(turn, (nonlinearity, backward)): (usize, _)| {
            let (rows, cols) = SHAPES[turn % 5];
            Self { nonlinearity, backward, input: Shape::new(DType::WIDE[turn % 3], rows, cols) }
        };
        passes.chain([(None, false)]).enumerate().map(fusion).collect()
    }

    /// Its activation, and the way in which the kernel applies that.
    fn parts(self) -> (String, String) {
        let (activation, form) = match self.nonlinearity {
            Some(Nonlinearity::Plain(f)) => (format!("{f:?}"), "plain"),
            Some(Nonlinearity::Gated(f)) => (format!("{f:?}"), "gated"),
            Some(_) => ("clamped".into(), "gated"),
            None => ("none".into(), "none"),
        };
        (activation, format!("{form}, backward: {}", self.backward))
    }

    /// The F32 values of the GPU, which must be close to the FP64 reference.
    fn checked_values(self, x: &HostTensor, dy: Option<&HostTensor>) -> HostTensor {
        let (nonlinearity, directions) = (self.nonlinearity, DIRECTIONS[0]);
        let unfused = Recipe { nonlinearity, directions, ..Recipe::new(DType::F32, Scaling::PerTensor) };
        let [values, exact] = [unfused.on_gpu(&gpu(), x, dy), unfused.on_cpu(x, dy)]
            .map(|outcome| outcome.out.part(Direction::Rowwise).unwrap().data.clone());
        match nonlinearity {
            Some(Nonlinearity::Plain(f) | Nonlinearity::Gated(f)) if !f.is_smooth() => {
                compare::same(&values, &exact)
            }
            _ => compare::close(&values, &exact, 1.0),
        }
        .in_case(format!("{self:?}"));
        values
    }
}

#[derive(Clone, Copy, Debug)]
struct FusedCast {
    fusion: Fusion,
    scheme: usize,
    output: DType,
    directions: &'static [Direction],
    dbias: bool,
}

impl FusedCast {
    /// Every pair of options. A full run has every combination.
    fn chosen() -> Vec<Self> {
        let schemes: Vec<usize> = (0..Recipe::schemes(DType::E4M3).len()).collect();
        let all = variants!(FusedCast {
            fusion: &Fusion::all(),
            scheme: &schemes,
            output: DType::FP8,
            directions: &DIRECTIONS,
            dbias: &[false, true],
        });
        if is_full_run() {
            return all;
        }
        cover_pairs(all, |&Self { fusion, scheme, output, directions, dbias }| {
            let (directions, (activation, form)) = (format!("{directions:?}"), fusion.parts());
            constants!(
                ACTIVATION = activation,
                FORM = form,
                INPUT = fusion.input.dtype,
                ALIGNED = fusion.input.cols.is_multiple_of(16),
                SCHEME = scheme,
                OUTPUT = output,
                DIRECTIONS = directions,
                DBIAS = dbias,
            )
        })
    }
}

/// Every fused cast must equal the reference's cast of the very values that the GPU computes.
#[test]
#[ignore = "needs a GPU"]
fn every_fusion_with_every_scheme_equals_the_unfused_steps() {
    let casts = FusedCast::chosen();
    Fusion::all().into_par_iter().for_each(|fusion| {
        let Fusion { nonlinearity, backward, input } = fusion;
        let x = normal(input, 4);
        let x = HostTensor::from_fn(input, |row, col| x.get(row, col) * if row == 1 { 30.0 } else { 2.0 });
        let dy = nonlinearity.filter(|_| backward).map(|f| normal(f.output_shape(input).unwrap(), 5));
        let values = fusion.checked_values(&x, dy.as_ref());
        casts.par_iter().filter(|cast| cast.fusion == fusion).for_each(|cast| {
            let FusedCast { scheme, output, directions, dbias, .. } = *cast;
            Recipe { nonlinearity, directions, dbias, ..Recipe::schemes(output).remove(scheme) }.check_with(
                &gpu(),
                &x,
                dy.as_ref(),
                &values,
            );
        });
    });
}

/// Each side may be ragged alone, and a line may end anywhere in the sectors around a seam between tiles.
#[test]
#[ignore = "needs a GPU"]
fn lines_end_anywhere_around_a_seam() {
    [127, 128, 129, 143, 144, 159, 160, 161, 272, 400].into_par_iter().for_each(|rows| {
        for cols in [128, 129, 136, 144, 159, 161, 257] {
            let x = normal(Shape::new(DType::BF16, rows, cols), 6);
            for placement in Placement::ALL {
                Recipe { placement, ..Recipe::new(DType::E4M3, Scaling::PerTensor) }.check(&gpu(), &x);
            }
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn zeros_tiny_values_nan_and_infinity_on_every_path() {
    DType::WIDE.par_iter().for_each(|&input| {
        Recipe::schemes(DType::E4M3).into_par_iter().for_each(|recipe| {
            let (stream, x) = (gpu(), special_blocks(input));
            recipe.check(&stream, &x);
            Recipe { placement: Placement::Shifted, ..recipe.clone() }.check(&stream, &x);
            if !recipe.scaling.is_mxfp8() {
                for (epsilon, on) in [(0.0, false), (0.0, true), (1e-4, false)] {
                    Recipe { epsilon, power_of_two: Some(on), ..recipe.clone() }
                        .check(&stream, &block_of(&x, 0..128, 0..256));
                }
            }
        });
    });
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_exact_to_the_last_row() {
    // With twice the columns, the FP8 outputs pass 2^32 bytes too.
    let (stream, rows, cols) = (gpu(), cases::HUGE.0, 2 * cases::HUGE.1);
    let x = device_normal(&stream, rows, cols).unwrap();
    let layout = Layout::new(Shape::new(DType::E4M3, rows, cols), Scaling::Block1x128).unwrap();
    let mut out = Quantized::zeros(&stream, layout, Direction::BOTH).unwrap();
    Cast::new(x.view()).run(&stream, out.view_mut()).unwrap();

    let last = rows - 129..rows;
    let wanted = Recipe::new(DType::E4M3, Scaling::Block1x128)
        .on_cpu(&download_block(&stream, &x, last.clone(), 0..cols).unwrap(), None);
    for (direction, rows, cols) in
        [(Direction::Rowwise, last.clone(), 0..cols), (Direction::Columnwise, 0..cols, last)]
    {
        let got = download_block(&stream, &out.part(direction).unwrap().data, rows, cols).unwrap();
        compare::identical(&got, &wanted.out.part(direction).unwrap().data).in_case(format!("{direction:?}"));
    }
}
