//! The gather and the SwiGLU, held against the plain product that the other tests vouch for.

mod gpu {
    use std::sync::Arc;

    use fusewire_grouped_gemm::cudarc::driver::CudaStream;
    use fusewire_grouped_gemm::*;
    use fusewire_testkit::compare::{self, Judge, assert_refused};
    use fusewire_testkit::*;
    use rayon::prelude::*;

    const SIZES: &[usize] = &[1, 63, 64, 65, 0, 129, 250, 600];
    const USED: usize = 1172;
    const ROWS: usize = USED + 9;

    /// Each height of tile, and the portable kernel. A fixed config fixes the order of a sum.
    fn configs() -> Vec<Config> {
        let chosen = Config::choose(
            &Problem::new(Pass::Forward, DType::BF16, 1, 1, 1, 1),
            &Device::of(gpu().context()).unwrap(),
        );
        let with = |(tile_rows, cluster, stages)| {
            let mut config = chosen;
            (config.tile_rows, config.cluster, config.stages) = (tile_rows, cluster, stages);
            config
        };
        [(64, 1, 8), (192, 1, 5), (256, 2, 4)].map(with).into_iter().chain([Config::PORTABLE]).collect()
    }

    fn random(stream: &Arc<CudaStream>, rows: usize, cols: usize, placement: Placement) -> Guarded {
        Guarded::new(stream, &normal(Shape::new(DType::BF16, rows, cols), (rows + cols) as u64), placement)
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_gather_gives_the_bits_of_a_copy() {
        let cases = configs().into_iter().map(|config| (config, Placement::Strided, false));
        let [highest, portable] = [configs()[2], configs()[3]];
        let odd = [highest, portable]
            .into_iter()
            .flat_map(|config| [(config, Placement::Shifted, true), (config, Placement::Strided, true)]);
        cases.chain(odd).collect::<Vec<_>>().into_par_iter().for_each(|case @ (config, placement, stray)| {
            let (stream, n, k) = (gpu(), 328, if placement == Placement::Shifted { 203 } else { 200 });
            let mut groups = Groups::from_sizes(&stream, SIZES).unwrap();
            // The indices of spare rows are out of range, and must not be looked at.
            let mut indices: Vec<i32> =
                (0..ROWS as i32).map(|row| if row < USED as i32 { row * 37 % 301 } else { -1 }).collect();
            if stray {
                (indices[0], indices[200], indices[USED - 1]) = (301, -1, i32::MIN);
            }
            let [(x, x_copy), (dy, dy_copy)] = [k, n].map(|cols| {
                let source = random(&stream, 301, cols, placement);
                let copy = Guarded::new(&stream, &reference::gather(&source.download(), &indices), placement);
                (source, copy)
            });
            let (weights, indices) =
                (random(&stream, SIZES.len() * n, k, placement), stream.clone_htod(&indices).unwrap());
            let [x, dy] = [&x, &dy].map(|source| Operand::gather(source.view(), &indices));
            let [x_copy, dy_copy, w] =
                [&x_copy, &dy_copy, &weights].map(|tensor| Operand::from(tensor.view()));

            let pairs = [
                (GroupedGemm::forward(x, w), GroupedGemm::forward(x_copy, w), (ROWS, n)),
                (GroupedGemm::dgrad(dy, w), GroupedGemm::dgrad(dy_copy, w), (ROWS, k)),
                (GroupedGemm::wgrad(dy, x_copy), GroupedGemm::wgrad(dy_copy, x_copy), (SIZES.len() * n, k)),
                (GroupedGemm::wgrad(dy_copy, x), GroupedGemm::wgrad(dy_copy, x_copy), (SIZES.len() * n, k)),
                (GroupedGemm::wgrad(dy, x), GroupedGemm::wgrad(dy_copy, x_copy), (SIZES.len() * n, k)),
            ];
            let mut y = random(&stream, ROWS, n, placement);
            let plan = GroupedGemm::forward(x, w)
                .groups(&groups)
                .config(config)
                .plan(&stream, y.view_mut())
                .unwrap();
            let realigns = config.backend == Backend::Hopper && placement == Placement::Shifted;
            assert!(!realigns || plan.to_string().contains("the rows of x do not start"), "{plan}");

            for (index, (gathered, copied, (rows, cols))) in pairs.into_iter().enumerate() {
                let [got, wanted] = [gathered, copied].map(|gemm| {
                    let mut out = Guarded::poisoned(&stream, Shape::new(DType::BF16, rows, cols), placement);
                    gemm.groups(&groups).config(config).run(&stream, out.view_mut()).unwrap();
                    out.download()
                });
                compare::identical(&got, &wanted).in_case(format!("product {index} of {case:?}"));
                assert_eq!(groups.take_fault(&stream).unwrap(), stray, "product {index} of {case:?}");
            }
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn swiglu_and_its_gradient_follow_the_product() {
        // 192 units fuse, and leave a block of the last cluster idle. The others take the separate kernel.
        let fused = configs().into_iter().map(|config| (config, 192, Placement::Strided));
        let others = [(configs()[2], 72, Placement::Dense), (configs()[2], 67, Placement::Shifted)];
        let of_swiglu = fused.chain(others).map(|shape| (shape, Nonlinearity::SWIGLU, false));
        let clamped = Nonlinearity::ClampedSwiglu(Clamp::new(5.0).after_activation(true));
        let of_other_forms =
            [(configs()[2], 192, Placement::Strided), (configs()[2], 331, Placement::Shifted)]
                .into_iter()
                .flat_map(|shape| [(shape, clamped, true), (shape, Activation::GeluErf.into(), false)]);
        of_swiglu.chain(of_other_forms).collect::<Vec<_>>().into_par_iter().for_each(
            |case @ ((config, units, placement), nonlinearity, interleaved)| {
                let (width, on_cpu) = (
                    if nonlinearity.is_gated() { 2 * units } else { units },
                    reference::Units::new(nonlinearity).interleaved(interleaved),
                );
                let (stream, depth, name) = (gpu(), 64, format!("{case:?}"));
                let groups = Groups::from_sizes(&stream, SIZES).unwrap();
                let scales: Vec<f32> = normal(Shape::new(DType::F32, 1, ROWS), 1).values().collect();
                let row_scales = Guarded::floats(&stream, &scales);
                let output =
                    |dtype, cols| Guarded::poisoned(&stream, Shape::new(dtype, ROWS, cols), placement);
                let run = |gemm: GroupedGemm, cols: usize| {
                    let mut out = output(DType::BF16, cols);
                    gemm.groups(&groups).config(config).run(&stream, out.view_mut()).unwrap();
                    out.download()
                };
                let used = |tensor: &HostTensor| {
                    let spare = tensor.rows(USED..ROWS);
                    compare::identical(&spare, &poison(spare.shape()))
                        .in_case(format!("spare rows of {name}"));
                    tensor.rows(0..USED)
                };

                // The depth is one step, so the product has the same bits whichever tile has it.
                let (x, up) = (
                    random(&stream, ROWS, depth, placement),
                    random(&stream, SIZES.len() * width, depth, placement),
                );
                let (bias, mut saved) =
                    (random(&stream, SIZES.len(), width, placement), output(DType::BF16, width));
                let forward = || GroupedGemm::forward(x.view(), up.view()).bias(bias.view());
                let planned = forward()
                    .swiglu(
                        Swiglu::forward(saved.view_mut()).nonlinearity(nonlinearity).interleaved(interleaved),
                    )
                    .groups(&groups)
                    .config(config);
                let plan = planned.plan(&stream, output(DType::BF16, units).view_mut()).unwrap().to_string();
                let fuses = config.backend == Backend::Hopper && units == 192;
                assert!(
                    plan.contains(if fuses { "SwiGLU in the epilogue" } else { "second kernel" }),
                    "{plan}"
                );
                let got = run(
                    forward().swiglu(
                        Swiglu::forward(saved.view_mut())
                            .nonlinearity(nonlinearity)
                            .interleaved(interleaved)
                            .row_scales(&row_scales),
                    ),
                    units,
                );
                compare::identical(&saved.download(), &run(forward(), width))
                    .in_case(format!("saved of {name}"));
                let product = used(&saved.download());
                compare::close(&used(&got), &on_cpu.forward(&product, Some(&scales)).unwrap(), 0.01)
                    .in_case(&name);

                let (down, mut parts) = (
                    random(&stream, SIZES.len() * depth, units, placement),
                    output(DType::F32, units.div_ceil(Swiglu::BLOCK)),
                );
                let backward =
                    || Swiglu::backward(saved.view()).nonlinearity(nonlinearity).interleaved(interleaved);
                let dgrad = || GroupedGemm::dgrad(x.view(), down.view());
                let swiglu = backward().row_scales(&row_scales).row_scale_grads(parts.view_mut());
                let (got, dunits) = (run(dgrad().swiglu(swiglu), width), used(&run(dgrad(), units)));
                let (wanted, wanted_parts) = on_cpu.backward(&product, &dunits, Some(&scales)).unwrap();
                compare::close(&used(&got), &wanted, 0.01).in_case(format!("gradient of {name}"));
                let wanted_parts: Vec<f64> = wanted_parts.values().map(f64::from).collect();
                compare::rows_within(&used(&parts.download()), &wanted_parts, 1e-5)
                    .map(drop)
                    .in_case(format!("parts of {name}"));

                let unscaled = run(dgrad().swiglu(backward()), width);
                let (wanted, _) = on_cpu.backward(&product, &dunits, None).unwrap();
                compare::close(&used(&unscaled), &wanted, 0.01)
                    .in_case(format!("unscaled gradient of {name}"));
            },
        );
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn transposed_weights_give_the_bits_of_a_transposed_copy() {
        // Every depth is one step, so the order of a sum does not depend on its tile.
        let (sizes, n, k) = ([1, 16, 0, 9], 56, 40);
        [configs()[2], Config::PORTABLE].into_par_iter().for_each(|config| {
            let (stream, place) = (gpu(), Placement::Strided);
            let groups = Groups::from_sizes(&stream, &sizes).unwrap();
            let [x, dy, w] =
                [(26, k), (26, n), (4 * n, k)].map(|(rows, cols)| random(&stream, rows, cols, place));
            let turn = |stack: &HostTensor| {
                HostTensor::from_fn(Shape::new(DType::BF16, 4 * k, n), |row, col| {
                    stack.get(row / k * n + col, row % k)
                })
            };
            let turned = Guarded::new(&stream, &turn(&w.download()), place);
            let run = |gemm: GroupedGemm, rows, cols| {
                let mut out = Guarded::poisoned(&stream, Shape::new(DType::BF16, rows, cols), place);
                gemm.groups(&groups).config(config).run(&stream, out.view_mut()).unwrap();
                out.download()
            };
            let got = run(GroupedGemm::forward(x.view(), turned.view()).transposed(true), 26, n);
            compare::identical(&got, &run(GroupedGemm::forward(x.view(), w.view()), 26, n)).in_case(config);
            let got = run(GroupedGemm::dgrad(dy.view(), turned.view()).transposed(true), 26, k);
            compare::identical(&got, &run(GroupedGemm::dgrad(dy.view(), w.view()), 26, k)).in_case(config);

            let [mut dbias, mut wanted] =
                [(); 2].map(|()| Guarded::poisoned(&stream, Shape::new(DType::F32, 4, n), place));
            let wgrad = || GroupedGemm::wgrad(dy.view(), x.view());
            let got = run(wgrad().transposed(true).dbias(dbias.view_mut()), 4 * k, n);
            compare::identical(&got, &turn(&run(wgrad().dbias(wanted.view_mut()), 4 * n, k))).in_case(config);
            compare::identical(&dbias.download(), &wanted.download()).in_case(config);
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn misplaced_fusions_are_refused() {
        let stream = gpu();
        let (groups, rows) =
            (Groups::from_sizes(&stream, &[8]).unwrap(), stream.alloc_zeros::<i32>(8).unwrap());
        let [x, w, mut saved, mut out] = [(8, 8), (16, 8), (8, 16), (8, 8)]
            .map(|(rows, cols)| random(&stream, rows, cols, Placement::Dense));
        let (before, few) = (out.download(), Guarded::floats(&stream, &[1.0; 7]));
        let mut refuse = |gemm: GroupedGemm, argument, rule| {
            assert_refused(gemm.groups(&groups).run(&stream, out.view_mut()), argument, rule)
        };
        let forward = || GroupedGemm::forward(x.view(), w.view());
        refuse(GroupedGemm::forward(x.view(), Operand::gather(x.view(), &rows)), "weights", Rule::Value);
        refuse(
            GroupedGemm::forward(Operand::gather(x.view(), &rows.slice(1..)), x.view()),
            "out",
            Rule::Shape,
        );
        refuse(forward().swiglu(Swiglu::backward(saved.view())), "swiglu", Rule::Value);
        refuse(forward().swiglu(Swiglu::forward(saved.view_mut())).accumulate(true), "swiglu", Rule::Value);
        refuse(
            forward().swiglu(Swiglu::forward(saved.view_mut()).row_scales(&few)),
            "row_scales",
            Rule::Shape,
        );
        refuse(
            GroupedGemm::dgrad(x.view(), x.view()).swiglu(Swiglu::backward(saved.view())),
            "out",
            Rule::Shape,
        );
        assert_eq!(out.download(), before);
    }
}
