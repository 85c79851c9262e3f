use fusewire_core::*;
use fusewire_testkit::compare::assert_refused;
use fusewire_testkit::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

fn describe(bytes: usize, shape: Shape, stride: usize) -> Result<Shape> {
    // SAFETY: the descriptor is never given to an operation.
    let buffer = unsafe { Buffer::<u8>::from_raw(0x1000, bytes) };
    Tensor::from_buffer(buffer, shape, stride).map(|tensor| tensor.shape())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_tensor_needs_exactly_the_bytes_up_to_its_last_element(rows in 1..99usize, cols in 1..99usize, gap in 0..9usize) {
        let (shape, needed) = (Shape::new(DType::BF16, rows, cols), 2 * ((rows - 1) * (cols + gap) + cols));
        prop_assert_eq!(describe(needed, shape, cols + gap).unwrap(), shape);
        assert_refused(describe(needed - 1, shape, cols + gap), "buffer", Rule::Shape);
    }

    #[test]
    fn the_capacity_holds_every_routing_and_no_more(sizes in vec(0..300usize, 1..9), multiple in 1..200usize) {
        let (rows, groups) = (sizes.iter().sum::<usize>(), sizes.len());
        let padded = |sizes: &[usize]| sizes.iter().map(|size| size.next_multiple_of(multiple)).sum::<usize>();
        let singles = (groups - 1).min(rows);
        let worst = [vec![1; singles], vec![rows - singles]].concat();
        let capacity = padded_capacity(rows, groups, multiple).unwrap();
        prop_assert!(padded(&sizes) <= capacity && padded(&worst) == capacity);
    }

    #[test]
    fn blocks_and_padding_fill_the_scales_exactly_once(scaling in 0..5usize, direction in 0..2usize, rows in 1..300usize, cols in 1..600usize, count in 0..3usize) {
        let (grouping, direction) = (if count == 0 { Grouping::Whole } else { Grouping::Stacked(count) }, Direction::BOTH[direction]);
        let layout = Layout::grouped(Shape::new(DType::E4M3, rows * count.max(1), cols), Scaling::FP8[scaling], grouping).unwrap();
        let blocks = layout.blocks(direction, None).unwrap();
        let mut places: Vec<_> = blocks.iter().map(|block| block.scale).chain(layout.scale_padding(direction)).collect();
        places.sort_unstable();
        let Shape { rows, cols, .. } = layout.scale_shape(direction);
        prop_assert!(places.into_iter().eq((0..rows * cols).map(|index| (index / cols, index % cols))));
    }
}

#[test]
fn impossible_descriptors_are_refused() {
    assert_refused(describe(1 << 20, Shape::new(DType::F32, 4, 8), 7), "stride", Rule::Shape);
    assert_refused(describe(1 << 20, Shape::new(DType::E2M1, 4, 8), 9), "stride", Rule::Shape);
    assert_refused(describe(usize::MAX, Shape::new(DType::F32, 4, 8), usize::MAX), "buffer", Rule::Shape);
    assert_refused(describe(usize::MAX, Shape::new(DType::F32, MAX_EXTENT + 1, 1), 1), "tensor", Rule::Limit);
    assert_refused(padded_capacity(MAX_EXTENT, 2, 128), "groups", Rule::Limit);
    assert_refused(Layout::new(Shape::new(DType::BF16, 4, 4), Scaling::Block1x128), "layout", Rule::DType);
    assert_refused(
        Layout::grouped(Shape::new(DType::E4M3, 5, 4), Scaling::Mxfp8, Grouping::Stacked(2)),
        "grouping",
        Rule::Shape,
    );

    let layout = Layout::new(Shape::new(DType::E4M3, 5, 4), Scaling::Block1x128).unwrap();
    let data = || Part::new(HostTensor::zeros(layout.shape()));
    assert_refused(Quantized::new(layout).with(Direction::Rowwise, data()), "scale_inv", Rule::Value);
    assert_refused(Quantized::new(layout).with(Direction::Columnwise, data()), "data", Rule::Shape);
}

/// Stored tensors depend on these. A change needs a new `LAYOUT_FORMAT` and a migration.
#[test]
fn layout_format_1_keeps_its_shapes() {
    let shapes = |scaling: Scaling, grouping| {
        let dtype = if scaling.is_nvfp4() { DType::E2M1 } else { DType::E4M3 };
        let layout = Layout::grouped(Shape::new(dtype, 390, 700), scaling, grouping).unwrap();
        let all = [
            layout.scale_shape(Direction::Rowwise),
            layout.data_shape(Direction::Columnwise),
            layout.scale_shape(Direction::Columnwise),
        ];
        all.map(|shape| (shape.rows, shape.cols))
    };
    assert_eq!(LAYOUT_FORMAT, 1);
    assert_eq!(shapes(Scaling::PerTensor, Grouping::Routed(5)), [(1, 5), (700, 1024), (1, 5)]);
    assert_eq!(shapes(Scaling::Block1x128, Grouping::Whole), [(6, 392), (700, 390), (4, 700)]);
    assert_eq!(shapes(Scaling::Block1x128, Grouping::Routed(5)), [(6, 392), (700, 1024), (8, 700)]);
    assert_eq!(shapes(Scaling::Block128x128, Grouping::Stacked(3)), [(6, 8), (700, 768), (6, 8)]);
    assert_eq!(shapes(Scaling::Nvfp4, Grouping::Whole), [(512, 44), (700, 400), (768, 28)]);
    assert_eq!(shapes(Scaling::Mxfp8, Grouping::Whole), [(512, 24), (390, 700), (16, 768)]);
    assert_eq!(shapes(Scaling::Mxfp8Swizzled, Grouping::Routed(5)), [(512, 24), (1024, 700), (768, 32)]);
}

#[test]
fn a_missing_driver_or_gpu_is_an_error_that_names_the_fix() {
    let message = open_gpu(4096).unwrap_err().to_string();
    assert!(message.contains("install version") || message.contains("check nvidia-smi"), "{message}");
}
