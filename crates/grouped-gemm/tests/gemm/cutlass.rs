//! What only the CUTLASS back end has: its workspace and its refusals. `gpu.rs` checks its results.

use fusewire_core::jit::Arch;
use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::assert_refused;

/// This calls into every linked instance, with or without a driver.
#[test]
fn an_architecture_has_a_workspace_size_or_an_error_with_the_fix() {
    let mut built = 0;
    for &arch in Arch::ALL {
        let mut device = Device::H100;
        device.arch = arch;
        match [0, 1024].map(|groups| cutlass_workspace_len(&device, groups)) {
            [Ok(none), Ok(many)] => {
                // Each block has a descriptor of each operand; each group three extents, addresses and strides.
                assert!(none >= device.multiprocessors * 3 * 128, "{none} bytes for {arch}");
                assert_eq!(many - none, 1024 * 3 * (4 + 8 + 8));
                assert_refused(cutlass_workspace_len(&device, usize::MAX), "groups", Rule::Limit);
                built += 1;
            }
            [Err(Error::Unsupported(message)), Err(_)] => {
                let fix = if matches!(arch.capability(), 90 | 100) {
                    "FUSEWIRE_CUTLASS_ARCH"
                } else {
                    "sm_90a and sm_100a"
                };
                assert!(message.contains(fix) && message.contains(&arch.to_string()), "{message}");
            }
            other => panic!("{other:?} for {arch}"),
        }
    }
    assert!(built > 0);
}

mod gpu {
    use fusewire_testkit::*;

    use super::*;

    #[test]
    #[ignore = "needs a GPU"]
    fn warming_up_touches_neither_the_output_nor_the_workspace() {
        let (stream, shape) = (gpu(), Shape::new(DType::BF16, 2 * 32, 32));
        let (x, groups) =
            (device_normal(&stream, 10, 32).unwrap(), Groups::from_sizes(&stream, &[10, 0]).unwrap());
        let mut dw = Guarded::poisoned(&stream, shape, Placement::Dense);
        let mut workspace = cutlass_workspace(&stream, 2).unwrap();
        let gemm = GroupedGemm::wgrad(x.view(), x.view()).groups(&groups).cutlass(&mut workspace);
        warm_up(|| gemm.run(&stream, dw.view_mut())).unwrap();

        let bytes = stream.clone_dtoh(&workspace).unwrap();
        assert_eq!(dw.download(), poison(shape));
        assert!(bytes.iter().all(|&byte| byte == 0));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn swiglu_follows_its_product() {
        let stream = gpu();
        let [x, weights] = [70, 2 * 128].map(|rows| device_normal(&stream, rows, 32).unwrap());
        let (groups, mut workspace) =
            (Groups::from_sizes(&stream, &[5, 65]).unwrap(), cutlass_workspace(&stream, 2).unwrap());
        let [mut plain, mut saved, mut units] = [128, 128, 64]
            .map(|cols| Guarded::poisoned(&stream, Shape::new(DType::BF16, 70, cols), Placement::Dense));
        let forward = || GroupedGemm::forward(x.view(), weights.view()).groups(&groups);
        forward().cutlass(&mut workspace).run(&stream, plain.view_mut()).unwrap();
        forward()
            .cutlass(&mut workspace)
            .swiglu(Swiglu::forward(saved.view_mut()))
            .run(&stream, units.view_mut())
            .unwrap();
        assert_eq!(saved.download(), plain.download());
        compare::close(&units.download(), &reference::swiglu(&plain.download(), None).unwrap(), 0.01)
            .unwrap();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn what_it_cannot_do_is_refused_by_name() {
        use DType::{BF16, E4M3, F32};
        use Placement::{Dense, Shifted, Strided};

        let stream = gpu();
        let tensor = |dtype, rows, cols, placement| {
            Guarded::poisoned(&stream, Shape::new(dtype, rows, cols), placement)
        };
        let fp8 = |rows, grouping| {
            let layout = Layout::grouped(Shape::new(E4M3, rows, 32), Scaling::Block1x128, grouping).unwrap();
            Quantized::zeros(&stream, layout, Direction::BOTH).unwrap()
        };
        let (x, w) = (device_normal(&stream, 10, 32).unwrap(), device_normal(&stream, 32, 32).unwrap());
        let (x8, w8) = (fp8(10, Grouping::Routed(2)), fp8(32, Grouping::Stacked(2)));
        let (shifted, narrow) = (tensor(BF16, 32, 32, Shifted), tensor(BF16, 24, 32, Dense));
        let (bias, mut saved) = (tensor(BF16, 2, 16, Dense), tensor(BF16, 10, 16, Dense));
        let groups = Groups::from_sizes(&stream, &[4, 6]).unwrap();
        let mut workspace = cutlass_workspace(&stream, 2).unwrap();
        let mut refuse = |gemm: GroupedGemm, mut out: Guarded, argument, rule| {
            // One byte is missing, which is the last thing to be noticed.
            let mut short = workspace.slice_mut(1..);
            assert_refused(
                gemm.groups(&groups).cutlass(&mut short).run(&stream, out.view_mut()),
                argument,
                rule,
            );
            assert_eq!(out.download(), poison(out.view().shape()));
        };
        let (forward, out) = (|| GroupedGemm::forward(x.view(), w.view()), || tensor(BF16, 10, 16, Dense));

        refuse(GroupedGemm::forward(x8.view(), w8.view()), out(), "x", Rule::DType);
        refuse(forward(), tensor(F32, 10, 16, Dense), "out", Rule::DType);
        refuse(forward().bias(bias.view()), out(), "bias", Rule::Value);
        refuse(forward().gelu(saved.view_mut()), out(), "gelu", Rule::Value);
        refuse(forward().config(Config::PORTABLE), out(), "config", Rule::Value);
        refuse(GroupedGemm::forward(x.view(), shifted.view()), out(), "weights", Rule::Memory);
        refuse(forward(), tensor(BF16, 10, 16, Shifted), "out", Rule::Memory);
        refuse(
            GroupedGemm::forward(x.view(), narrow.view()),
            tensor(BF16, 10, 12, Strided),
            "out",
            Rule::Shape,
        );
        let rows = stream.alloc_zeros::<i32>(10).unwrap();
        refuse(GroupedGemm::forward(Operand::gather(x.view(), &rows), w.view()), out(), "x", Rule::Value);
        refuse(forward(), out(), "workspace", Rule::Shape);
    }
}
