//! FP8 weights as checkpoints store them, against the FP64 product of their dequantized values.

use fusewire_grouped_gemm::WeightFormat::{Fp8Block, Fp8Row, Fp8Tensor};
use fusewire_grouped_gemm::reference::{Product, dequantize};
use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::Cast;
use rayon::prelude::*;

#[derive(Clone, Copy, Debug)]
struct Case {
    format: WeightFormat,
    scale_type: DType,
    /// The matrices of an expert: 1, 2, or 0 where one scale covers all experts.
    each: usize,
    n: usize,
    k: usize,
    listed: bool,
    sizes: &'static [usize],
    placement: Placement,
}

const DECODE: &[usize] = &[3, 0, 17];
const PREFILL: &[usize] = &[700, 0, 1300];

impl Case {
    fn new(format: WeightFormat, scale_type: DType, each: usize, n: usize, k: usize) -> Self {
        Self { format, scale_type, each, n, k, listed: false, sizes: DECODE, placement: Placement::Dense }
    }

    /// The stack, or each expert. Magnitudes change every 32 rows and 128 columns, so that a wrong scale shows.
    fn weights(&self) -> Vec<StoredWeights<HostTensor>> {
        let (experts, n) = (self.sizes.len(), self.n);
        let noise = normal(Shape::new(DType::F32, experts * n, self.k), 1);
        let all = HostTensor::from_fn(noise.shape(), |row, col| {
            noise.get(row, col) * (1 + row / 32) as f32 / (1 + col / 128) as f32
        });
        let quantize = |weights: HostTensor, count: usize| {
            quantize_stored(&weights, self.format, (self.each * count).max(1), self.scale_type)
        };
        match self.listed {
            true => (0..experts).map(|expert| quantize(all.rows(expert * n..(expert + 1) * n), 1)).collect(),
            false => vec![quantize(all, experts)],
        }
    }

    fn check(&self) -> Result<()> {
        let (stream, sizes, rows) = (gpu(), self.sizes, self.sizes.iter().sum());
        let groups = Groups::from_sizes(&stream, sizes)?;
        let source = DeviceTensor::upload(&stream, &normal(Shape::new(DType::BF16, rows, self.k), 0))?;
        let codes = Shape::new(DType::E4M3, rows, self.k);
        let layout = Layout::grouped(codes, Scaling::Block1x128, Grouping::Routed(sizes.len()))?;
        let mut x = Quantized::zeros(&stream, layout, &[Direction::Rowwise])?;
        Cast::new(source.view()).groups(&groups).run(&stream, x.view_mut())?;

        let host = self.weights();
        let guarded: Vec<_> =
            host.iter().map(|host| GuardedStored::new(&stream, host, self.placement)).collect();
        let list = List::new(&stream, guarded.iter().filter(|_| self.listed).map(GuardedStored::view))?;
        let weights = if self.listed { Operand::from(&list) } else { guarded[0].view().into() };
        let mut out = Guarded::poisoned(&stream, Shape::new(DType::BF16, rows, self.n), Placement::Dense);
        let gemm = || GroupedGemm::forward(x.view(), weights).groups(&groups);
        assert!(self.placement == Placement::Shifted || !gemm().plan(&stream, out.view_mut())?.is_fallback());
        gemm().run(&stream, out.view_mut())?;

        let x = dequantize(&x.download(&stream)?, Direction::Rowwise, Some(sizes), DType::F32)?;
        let (out, values) = (out.download(), host.iter().map(StoredWeights::dequantize).collect::<Vec<_>>());
        let mut start = 0;
        for (group, &size) in sizes.iter().enumerate() {
            let (tensor, first) = if self.listed { (group, 0) } else { (0, group * self.n) };
            let weights = values[tensor].rows(first..first + self.n);
            let product = Product::new(Pass::Forward, &x.rows(start..start + size), &weights)?;
            let judge = |index: usize| {
                let (row, col) = (index / self.n, index % self.n);
                let (got, exact, magnitude) =
                    (out.get(start + row, col), product.get(row, col), product.magnitude(row, col));
                compare::sum_within_bound(got, DType::BF16, exact, magnitude, self.k, compare::FP8_SUM_ERROR)
                    .map_err(|difference| format!("[{row}, {col}] {difference}"))
            };
            (0..size * self.n)
                .into_par_iter()
                .try_for_each(judge)
                .in_case(format!("group {group} of {self:?}"));
            start += size;
        }
        Ok(())
    }
}

fn check_all(cases: impl IntoIterator<Item = Case>) {
    cases.into_iter().collect::<Vec<Case>>().par_iter().for_each(|case| case.check().unwrap());
}

mod gpu {
    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn dense_block_scales_of_every_type() {
        let types = [DType::F32, DType::BF16, DType::F16, DType::E8M0];
        let cases = types.map(|scale_type| Case::new(Fp8Block, scale_type, 1, 256, 768));
        let ragged = Case { sizes: PREFILL, n: 328, k: 272, placement: Placement::Strided, ..cases[0] };
        check_all(cases.into_iter().chain([ragged, Case { listed: true, ..cases[1] }]));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn gate_and_up_with_blocks_of_their_own() {
        let halves = |inner: usize| Case::new(Fp8Block, DType::F32, 2, 2 * inner, 128);
        let tall = [Case { sizes: PREFILL, ..halves(96) }, Case { k: 384, listed: true, ..halves(192) }];
        check_all([96, 192, 256, 352, 704].map(halves).into_iter().chain(tall));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_scale_for_each_row() {
        let case = Case::new(Fp8Row, DType::BF16, 1, 200, 400);
        check_all([
            case,
            Case { sizes: PREFILL, ..case },
            Case { listed: true, scale_type: DType::F32, ..case },
        ]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_scale_for_the_stack_each_expert_or_each_half() {
        let case = |(each, n)| Case::new(Fp8Tensor, DType::F32, each, n, 400);
        let stacked = [(0, 200), (1, 200), (2, 200), (2, 256)].map(case);
        check_all(stacked.into_iter().chain([Case { listed: true, ..stacked[2] }]));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn unaligned_weights_and_scales() {
        let shifted = |format| Case {
            placement: Placement::Shifted,
            ..Case::new(format, DType::BF16, 2, 2 * 131, 200)
        };
        check_all([Fp8Block, Fp8Row, Fp8Tensor].map(shifted));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn weights_that_do_not_suit_the_call_are_refused() -> Result<()> {
        let stream = gpu();
        let groups = Groups::from_sizes(&stream, &[4, 4])?;
        let layout =
            Layout::grouped(Shape::new(DType::E4M3, 8, 128), Scaling::Block1x128, Grouping::Routed(2))?;
        let x = Quantized::zeros(&stream, layout, Direction::BOTH)?;
        let mut out = DeviceTensor::zeros(&stream, Shape::new(DType::BF16, 8, 128))?;
        let stored = |format, rows, matrices| {
            let host =
                quantize_stored(&normal(Shape::new(DType::F32, rows, 128), 0), format, matrices, DType::F32);
            GuardedStored::new(&stream, &host, Placement::Dense)
        };
        let mut forward = |weights: Operand<'_>| {
            GroupedGemm::forward(x.view(), weights).groups(&groups).run(&stream, out.view_mut())
        };
        assert_refused(forward(stored(Fp8Block, 256, 8).view().into()), "weights", Rule::Shape);
        let mixed = [stored(Fp8Block, 128, 1), stored(Fp8Row, 128, 1)];
        let mixed = List::new(&stream, mixed.iter().map(GuardedStored::view))?;
        assert_refused(forward((&mixed).into()), "weights", Rule::Value);
        Ok(())
    }
}
