//! A routing in the caller's memory.

mod gpu {
    use fusewire_moe::cudarc::driver::DevicePtr;
    use fusewire_moe::*;
    use fusewire_testkit::compare::{Judge, identical};
    use fusewire_testkit::*;

    use crate::problem::{Problem, random_ids};

    const SIZES: [usize; 3] = [33, 3, 5];

    #[test]
    #[ignore = "needs a GPU"]
    fn it_sorts_within_its_bytes_and_never_frees_them() {
        let (stream, [tokens, top_k, experts]) = (gpu(), SIZES);
        let Problem { ids, gates, .. } = Problem::new(DType::BF16, tokens, top_k, experts, 0, 0);
        let bytes = Guarded::bytes(&stream, Routing::raw_len(tokens, top_k, experts).unwrap());
        let address = bytes.bytes_view().device_ptr(&stream).0;
        // SAFETY: the bytes are that many, and outlive both routings.
        let borrow = || unsafe { Routing::from_raw(&stream, address, tokens, top_k, experts) }.unwrap();
        borrow()
            .update(&stream, &stream.clone_htod(&ids).unwrap(), &stream.clone_htod(&gates).unwrap())
            .unwrap();

        let wanted = reference::Routing::new(&ids, &gates, top_k, experts).unwrap();
        assert_eq!(stream.clone_dtoh(borrow().choice_rows()).unwrap(), wanted.choice_rows);
        assert_eq!(stream.clone_dtoh(borrow().row_gates()).unwrap(), wanted.row_gates);
        // This checks the guard bytes.
        bytes.download();
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn a_row_that_is_out_of_range_is_skipped_and_flagged() {
        let (stream, [tokens, top_k, experts]) = (gpu(), SIZES);
        let (pairs, x) = (tokens * top_k, normal(Shape::new(DType::BF16, tokens, 128), 1));
        let mut wanted =
            reference::Routing::new(&random_ids(pairs, experts, 2), &vec![1.0; pairs], top_k, experts)
                .unwrap();
        let mut bad_rows = wanted.choice_rows.clone();
        for (pair, row) in [(0, pairs as i32), (40, -2), (pairs - 1, i32::MAX)] {
            (bad_rows[pair], wanted.choice_rows[pair]) = (row, -1);
        }
        let arrays = [bad_rows, wanted.row_tokens.clone(), vec![0; pairs]]
            .map(|array| stream.clone_htod(&array).unwrap());
        let (groups, addresses) = (
            Groups::from_sizes(&stream, &wanted.sizes).unwrap(),
            arrays.each_ref().map(|array| array.device_ptr(&stream).0),
        );
        // SAFETY: each array has an element for every pair, and outlives the routing.
        let mut routing = unsafe { Routing::from_raw_parts(groups, tokens, top_k, addresses) }.unwrap();

        let (on_gpu, mut copied) =
            (Guarded::new(&stream, &x, Placement::Dense), normal(Shape { rows: pairs, ..x.shape() }, 3));
        let mut rows = Guarded::new(&stream, &copied, Placement::Dense);
        dispatch(&stream, on_gpu.view(), &routing, rows.view_mut()).unwrap();
        wanted.dispatch(&x, &mut copied).unwrap();
        identical(&rows.download(), &copied).in_case("dispatch");
        assert!(routing.take_fault(&stream).unwrap());

        let mut sums = Guarded::poisoned(&stream, x.shape(), Placement::Dense);
        Combine::new(rows.view(), &routing).gated(false).run(&stream, sums.view_mut()).unwrap();
        identical(&sums.download(), &wanted.combine(&copied, false).unwrap()).in_case("combine");
        assert!(routing.take_fault(&stream).unwrap());

        let shape = Shape { dtype: DType::E4M3, ..copied.shape() };
        let layout = Layout::grouped(shape, Scaling::Block1x128, Grouping::Routed(experts)).unwrap();
        let poison = poisoned_quantized(layout, &[Direction::Rowwise]);
        let mut codes = GuardedQuantized::new(&stream, &poison, Placement::Dense);
        dispatch_codes(&stream, on_gpu.view(), &routing, codes.view_mut()).unwrap();
        assert!(codes.download() != poison && routing.take_fault(&stream).unwrap());
    }
}
