//! FP8 outputs, held against the BF16 output and a cast of it.

mod gpu {
    use std::sync::Arc;

    use fusewire_grouped_gemm::Direction::{Columnwise, Rowwise};
    use fusewire_grouped_gemm::cudarc::driver::CudaStream;
    use fusewire_grouped_gemm::*;
    use fusewire_testkit::compare::{self, Judge, assert_refused};
    use fusewire_testkit::*;
    use fusewire_transpose::Cast;
    use rayon::prelude::*;

    /// The last is long enough for every cluster to take several tiles.
    const SIZES: &[usize] = &[1, 63, 64, 65, 0, 129, 250, 300, 600, 17_000];
    const ROWS: usize = 18_472 + 9;
    const DEPTH: usize = 272;

    /// An FP8 product whose sums are exact, so that they have the same bits whichever tile has them.
    struct Product {
        stream: Arc<CudaStream>,
        groups: Groups,
        pass: Pass,
        config: Config,
        tokens: Quantized<DeviceTensor>,
        weights: Quantized<DeviceTensor>,
        row_scales: Guarded,
    }

    /// Small whole numbers, times a power of two that changes with the row and from block to block.
    fn exact_values(rows: usize, cols: usize, run: usize) -> HostTensor {
        let values = normal(Shape::new(DType::BF16, rows, cols), (rows + cols) as u64);
        HostTensor::from_fn(values.shape(), |row, col| {
            values.get(row, col).round().clamp(-2.0, 2.0) / (2 << ((row / run + col / 128) % 3)) as f32
        })
    }

    fn layout(rows: usize, cols: usize, scaling: Scaling, grouping: Grouping) -> Layout {
        Layout::grouped(Shape::new(DType::E4M3, rows, cols), scaling, grouping).unwrap()
    }

    fn routed(cols: usize, scaling: Scaling) -> Layout {
        layout(ROWS, cols, scaling, Grouping::Routed(SIZES.len()))
    }

    impl Product {
        fn new(pass: Pass, cols: usize, tile_rows: usize) -> Self {
            let stream = gpu();
            let groups = Groups::from_sizes(&stream, SIZES).unwrap();
            let cast = |layout: Layout, run: usize| {
                let Shape { rows, cols, .. } = layout.shape();
                let values = DeviceTensor::upload(&stream, &exact_values(rows, cols, run)).unwrap();
                let mut codes = Quantized::zeros(&stream, layout, Direction::BOTH).unwrap();
                let cast = Cast::new(values.view());
                if run == 1 { cast.groups(&groups) } else { cast }.run(&stream, codes.view_mut()).unwrap();
                codes
            };
            let (n, k) = if pass == Pass::Forward { (cols, DEPTH) } else { (DEPTH, cols) };
            let stack = layout(SIZES.len() * n, k, Scaling::Block128x128, Grouping::Stacked(SIZES.len()));
            let (tokens, weights) = (cast(routed(DEPTH, Scaling::Block1x128), 1), cast(stack, 128));

            let mut scales: Vec<f32> = normal(Shape::new(DType::F32, 1, ROWS), 1).values().collect();
            (scales[70], scales[200], scales[700], scales[1000]) = (0.0, f32::NAN, f32::INFINITY, 1e-38);
            let problem = Problem::new(pass, DType::E4M3, 1000, 500 * tile_rows, n, k);
            let config = Config::choose(&problem, &Device::of(stream.context()).unwrap());
            Self {
                row_scales: Guarded::floats(&stream, &scales),
                stream,
                groups,
                pass,
                config,
                tokens,
                weights,
            }
        }

        fn with<'a>(&'a self, swiglu: Swiglu<'a>) -> GroupedGemm<'a, 'static> {
            let (tokens, weights) = (self.tokens.view(), self.weights.view());
            let gemm = match self.pass {
                Pass::Forward => GroupedGemm::forward(tokens, weights),
                _ => GroupedGemm::dgrad(tokens, weights),
            };
            gemm.groups(&self.groups).config(self.config).swiglu(swiglu.row_scales(&self.row_scales))
        }

        fn output(&self, dtype: DType, cols: usize) -> Guarded {
            Guarded::poisoned(&self.stream, Shape::new(dtype, ROWS, cols), Placement::Strided)
        }

        /// The scales start as zeros, which no scale is, but their padding is after a cast.
        fn codes(&self, layout: Layout, directions: &[Direction]) -> GuardedQuantized {
            let start = |shape: Shape| match shape.dtype {
                DType::F32 => Ok(HostTensor::from_fn(shape, |_, _| 0.0)),
                _ => Ok(poison(shape)),
            };
            let host = Quantized::from_fn(layout, directions, start).unwrap();
            GuardedQuantized::new(&self.stream, &host, Placement::Strided)
        }

        fn assert_is_cast_of(
            &self,
            got: &GuardedQuantized,
            values: &Guarded,
            directions: &[Direction],
            case: &str,
        ) {
            let mut wanted = self.codes(got.view().layout(), directions);
            let cast = Cast::new(values.view()).groups(&self.groups).propagate_infinity(true);
            cast.run(&self.stream, wanted.view_mut()).unwrap();
            compare::same_quantized(&got.download(), &wanted.download()).in_case(case);
        }
    }

    /// Only Hopper has these epilogues. Elsewhere this asserts the refusal, which is all that there is to test.
    fn is_refused_on_this_gpu() -> bool {
        if Device::of(gpu().context()).unwrap().arch == Device::H100.arch {
            return false;
        }
        let product = Product::new(Pass::Forward, 256, 256);
        let mut saved = product.output(DType::BF16, 256);
        let mut codes = product.codes(routed(128, Scaling::Block1x128), &[Rowwise]);
        let refusal = product.with(Swiglu::forward(saved.view_mut())).run(&product.stream, codes.view_mut());
        assert!(matches!(refusal, Err(Error::Unsupported(_))), "{refusal:?}");
        true
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_forward_epilogue_gives_the_bytes_of_a_cast() {
        if is_refused_on_this_gpu() {
            return;
        }
        // With 192 units, the last cluster has half a block of scales.
        [(256, 256), (256, 192), (192, 128), (64, 192)].into_par_iter().for_each(|(tile_rows, units)| {
            let (product, case) =
                (Product::new(Pass::Forward, 2 * units, tile_rows), format!("{tile_rows}, {units}"));
            let (mut saved, mut values) =
                (product.output(DType::BF16, 2 * units), product.output(DType::BF16, units));
            product.with(Swiglu::forward(saved.view_mut())).run(&product.stream, values.view_mut()).unwrap();

            for is_scratch in [false, true] {
                let mut own = product.output(DType::BF16, 2 * units);
                let (before, mut codes) =
                    (own.download(), product.codes(routed(units, Scaling::Block1x128), &[Rowwise]));
                let gemm = product.with(Swiglu::forward(own.view_mut()).keep_saved(!is_scratch));
                gemm.run(&product.stream, codes.view_mut()).unwrap();
                let wanted = if is_scratch { before } else { saved.download() };
                compare::identical(&own.download(), &wanted).in_case(format!("saved of {case}"));
                product.assert_is_cast_of(&codes, &values, &[Rowwise], &case);
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_backward_epilogue_gives_the_bytes_of_casts() {
        use Scaling::{Block1x128, Block128x128};
        if is_refused_on_this_gpu() {
            return;
        }
        let cases: [(usize, usize, Scaling, &[Direction]); 4] = [
            (256, 256, Block1x128, Direction::BOTH),
            (256, 256, Block128x128, &[Columnwise]),
            (256, 256, Block128x128, &[Rowwise]),
            (64, 128, Block128x128, Direction::BOTH),
        ];
        cases.into_par_iter().for_each(|case @ (tile_rows, units, scaling, directions)| {
            let (product, case) = (Product::new(Pass::Dgrad, units, tile_rows), format!("{case:?}"));
            let saved = normal(Shape::new(DType::BF16, ROWS, 2 * units), 2);
            let saved = Guarded::new(&product.stream, &saved, Placement::Strided);
            let [mut gradient, mut again] = [2 * units, units].map(|cols| product.output(DType::BF16, cols));
            let [mut parts, mut own_parts] =
                [(); 2].map(|()| product.output(DType::F32, units / Swiglu::BLOCK));
            let swiglu =
                Swiglu::backward(saved.view()).units(again.view_mut()).row_scale_grads(parts.view_mut());
            product.with(swiglu).run(&product.stream, gradient.view_mut()).unwrap();

            let mut codes = product.codes(routed(2 * units, Block1x128), directions);
            let mut unit_codes = product.codes(routed(units, scaling), &[Columnwise]);
            let swiglu = Swiglu::backward(saved.view()).row_scale_grads(own_parts.view_mut());
            product
                .with(swiglu.unit_codes(unit_codes.view_mut()))
                .run(&product.stream, codes.view_mut())
                .unwrap();
            compare::same(&own_parts.download(), &parts.download()).in_case(format!("parts of {case}"));
            product.assert_is_cast_of(&codes, &gradient, directions, &case);
            product.assert_is_cast_of(&unit_codes, &again, &[Columnwise], &format!("units of {case}"));
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn codes_that_no_epilogue_writes_are_refused() {
        let mut product = Product::new(Pass::Forward, 256, 256);
        let (stream, mut saved) = (product.stream.clone(), product.output(DType::BF16, 256));
        for (scaling, directions) in
            [(Scaling::Block1x128, Direction::BOTH), (Scaling::Block128x128, &[Rowwise])]
        {
            let mut codes = product.codes(routed(128, scaling), directions);
            let refusal = product.with(Swiglu::forward(saved.view_mut())).run(&stream, codes.view_mut());
            assert_refused(refusal, "out", Rule::Value);
        }
        let mut wide = product.codes(routed(256, Scaling::Block1x128), &[Rowwise]);
        let plain =
            GroupedGemm::forward(product.tokens.view(), product.weights.view()).groups(&product.groups);
        assert_refused(plain.run(&stream, wide.view_mut()), "out", Rule::DType);

        product.config = Config::PORTABLE;
        let mut codes = product.codes(routed(128, Scaling::Block1x128), &[Rowwise]);
        let plan = product.with(Swiglu::forward(saved.view_mut())).plan(&stream, codes.view_mut()).unwrap();
        assert!(!plan.can_quantize(), "{plan}");
        let refusal = product.with(Swiglu::forward(saved.view_mut())).run(&stream, codes.view_mut());
        assert!(matches!(refusal, Err(Error::Unsupported(_))), "{refusal:?}");
    }
}
