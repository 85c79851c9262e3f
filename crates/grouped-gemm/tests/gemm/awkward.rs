//! Shapes that take paths of their own: unaligned rows, few tiles, and very many groups.

mod gpu {
    use fusewire_grouped_gemm::*;
    use fusewire_testkit::*;

    use crate::case::Case;
    use crate::gpu::in_every_pass;
    use crate::library::Library;

    /// Rows are long enough to go round the stages, and odd widths give them every shift.
    fn unaligned_rows(config: Config) {
        use Placement::{Dense, Shifted};
        in_every_pass(Library::Fusewire, |pass, formats| {
            let case = |n, k, placement| Case {
                config: Some(config),
                placements: [placement, Dense],
                ..Case::new(pass, formats, &[1, 33, 0, 250, 901], n, k)
            };
            [case(907, 915, Dense), Case { nan_group: Some(3), ..case(139, 267, Shifted) }]
        });
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn unaligned_rows_in_the_highest_tiles() {
        let device = Device::of(gpu().context()).unwrap();
        unaligned_rows(Config::choose(
            &Problem::new(Pass::Forward, DType::BF16, 64, 1 << 16, 4096, 4096),
            &device,
        ));
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn unaligned_rows_in_the_portable_kernel() {
        unaligned_rows(Config::PORTABLE);
    }

    /// Routings are skewed, so that some clusters take several tiles and some slices of wgrad have no k-block.
    #[test]
    #[ignore = "needs a GPU"]
    fn few_deep_tiles_are_split_along_k() {
        let device = Device::of(gpu().context()).unwrap();
        in_every_pass(Library::Fusewire, |pass, formats| {
            let shapes: [(&[usize], usize, usize); 2] = match pass {
                Pass::Forward => [(&[16], 136, 3088), (&[1, 0, 130, 140, 131, 9], 400, 3088)],
                Pass::Dgrad => [(&[16], 3088, 144), (&[1, 0, 130, 140, 131, 9], 3088, 400)],
                Pass::Wgrad => [(&[5003], 136, 200), (&[130, 0, 9001], 200, 392)],
            };
            shapes.map(|(sizes, n, k)| {
                let plan = Plan::of(
                    &Problem::new(pass, formats[0].0, sizes.len(), sizes.iter().sum(), n, k),
                    &device,
                );
                let is_hopper = plan.config().unwrap().backend == Backend::Hopper;
                assert_eq!(plan.to_string().contains("slices"), is_hopper, "{plan}");
                let accumulate = pass == Pass::Wgrad && sizes.len() > 1;
                let case =
                    Case { bias: pass == Pass::Forward, accumulate, ..Case::new(pass, formats, sizes, n, k) };
                Case { output: if accumulate { DType::F32 } else { case.output }, ..case }
            })
        });
    }

    /// There are enough groups for a lookup by checkpoints, and for blocks that take several tiles.
    #[test]
    #[ignore = "needs a GPU"]
    fn thousands_of_small_groups() {
        let sizes: Vec<usize> =
            (0..2500).map(|group| if group == 1234 { 300 } else { group * 7 % 11 }).collect();
        in_every_pass(Library::Fusewire, |pass, formats| {
            [None, Some(Config::PORTABLE)]
                .map(|config| Case { config, ..Case::new(pass, formats, &sizes, 80, 144) })
        });
    }
}
