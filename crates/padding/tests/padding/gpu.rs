use std::sync::Arc;

use fusewire_padding::cudarc::driver::CudaStream;
use fusewire_padding::half::bf16;
use fusewire_padding::*;
use fusewire_testkit::compare::{Judge, assert_refused, identical};
use fusewire_testkit::*;
use rayon::prelude::*;

use crate::DTYPES;

/// Adds `extra` rows to one tensor, and drops them again.
fn tensor_round_trip(stream: &Arc<CudaStream>, shape: Shape, extra: usize, placement: Placement) {
    let x = random_bytes(shape, 1);
    let mut wanted = poison(Shape { rows: shape.rows + extra, ..shape });
    reference::pad(&x, &mut wanted).unwrap();
    let mut padded = Guarded::poisoned(stream, wanted.shape(), placement);
    let mut back = Guarded::poisoned(stream, shape, Placement::Dense);
    pad(stream, Guarded::new(stream, &x, placement).view(), padded.view_mut()).unwrap();
    unpad(stream, padded.view(), back.view_mut()).unwrap();
    identical(&padded.download(), &wanted).in_case(format!("{placement:?}"));
    identical(&back.download(), &x).in_case(format!("{placement:?}"));
}

#[test]
#[ignore = "needs a GPU"]
fn one_tensor_of_every_type_shape_and_placement() {
    cases::SHAPES.par_iter().enumerate().for_each(|(index, &(rows, cols))| {
        DTYPES.into_par_iter().for_each(|dtype| {
            for placement in Placement::ALL {
                tensor_round_trip(&gpu(), Shape::new(dtype, rows, cols), index, placement);
            }
        });
    });
}

/// Pads tensors of these `shapes` by at least `extra` rows, to a multiple of 16, and unpads them.
fn list_round_trip(
    stream: &Arc<CudaStream>,
    dtype: DType,
    shapes: &[(usize, usize)],
    extra: usize,
    placement: Placement,
) {
    let xs: Vec<_> =
        shapes.iter().map(|&(rows, cols)| random_bytes(Shape::new(dtype, rows, cols), cols as u64)).collect();
    let padded_shape =
        |x: &HostTensor| Shape { rows: (x.shape().rows + extra).next_multiple_of(16), ..x.shape() };
    let inputs: Vec<_> = xs.iter().map(|x| Guarded::new(stream, x, placement)).collect();
    let mut padded: Vec<_> =
        xs.iter().map(|x| Guarded::poisoned(stream, padded_shape(x), placement)).collect();
    let mut back: Vec<_> = xs.iter().map(|x| Guarded::poisoned(stream, x.shape(), placement)).collect();

    let list = List::new(stream, inputs.iter().map(Guarded::view)).unwrap();
    pad_list(stream, &list, &mut List::new(stream, padded.iter_mut().map(Guarded::view_mut)).unwrap())
        .unwrap();
    let list = List::new(stream, padded.iter().map(Guarded::view)).unwrap();
    unpad_list(stream, &list, &mut List::new(stream, back.iter_mut().map(Guarded::view_mut)).unwrap())
        .unwrap();
    let case = format!("{} tensors, {placement:?}", shapes.len());
    for ((x, padded), back) in xs.iter().zip(&padded).zip(&back) {
        let mut wanted = poison(padded_shape(x));
        reference::pad(x, &mut wanted).unwrap();
        identical(&padded.download(), &wanted).in_case(&case);
        identical(&back.download(), x).in_case(&case);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn lists_with_their_own_widths_and_rows() {
    let mut lists: Vec<Vec<(usize, usize)>> = vec![cases::SHAPES.to_vec()];
    lists.extend(
        cases::routings()
            .iter()
            .map(|(_, sizes)| sizes.iter().enumerate().map(|(i, &rows)| (rows, 8 + i % 5 * 136)).collect()),
    );
    lists.par_iter().enumerate().for_each(|(index, shapes)| {
        list_round_trip(&gpu(), DTYPES[index % 7], shapes, index % 2, Placement::ALL[index % 3]);
    });
}

#[test]
#[ignore = "needs a GPU"]
fn spare_rows_are_zeroed_and_no_others() {
    let stream = gpu();
    for (index, (rows, sizes)) in cases::routings().into_iter().enumerate() {
        let groups = Groups::from_sizes(&stream, &sizes).unwrap();
        for (cols, placement) in
            [0, 3, 256].into_iter().flat_map(|cols| Placement::ALL.map(|each| (cols, each)))
        {
            let mut wanted = random_bytes(Shape::new(DTYPES[index % 7], rows + 3000 * (index % 2), cols), 5);
            let mut out = Guarded::new(&stream, &wanted, placement);
            zero_spare_rows(&stream, &groups, out.view_mut()).unwrap();
            reference::zero_spare_rows(&sizes, &mut wanted).unwrap();
            identical(&out.download(), &wanted).in_case(format!("{index}, {cols}, {placement:?}"));
        }
    }
    for (offsets, covered) in [([5, 9, 7], 5..9), ([-3, 4, 99], 0..20), ([99, 1, 2], 20..20)] {
        let groups = Groups::from_offsets(stream.clone_htod(&offsets).unwrap()).unwrap();
        let mut wanted = random_bytes(Shape::new(DType::BF16, 20, 8), 6);
        let mut out = Guarded::new(&stream, &wanted, Placement::Dense);
        zero_spare_rows(&stream, &groups, out.view_mut()).unwrap();
        [0..covered.start, covered.end..20].into_iter().for_each(|rows| wanted.row_bytes_mut(rows).fill(0));
        identical(&out.download(), &wanted).in_case(format!("{offsets:?}"));
    }
}

/// Pads and unpads by `groups`, which must act as `sizes`.
fn round_trip(
    stream: &Arc<CudaStream>,
    shape: Shape,
    groups: &Groups,
    sizes: &[usize],
    multiple: usize,
    placement: Placement,
) {
    let case = format!("{shape} {placement:?} to {multiple} in {} groups", sizes.len());
    let x = random_bytes(shape, 3);
    let rows = padded_capacity(shape.rows, sizes.len(), multiple).unwrap();
    let (mut wanted, mut wanted_back) = (poison(Shape { rows, ..shape }), poison(shape));
    let padded_sizes = reference::pad_groups(&x, sizes, multiple, &mut wanted).unwrap();
    reference::unpad_groups(&wanted, sizes, multiple, &mut wanted_back).unwrap();

    let (mut padded, mut back) =
        (Guarded::poisoned(stream, wanted.shape(), placement), Guarded::poisoned(stream, shape, placement));
    let mut padded_groups =
        Groups::from_offsets(stream.clone_htod(&vec![-1; sizes.len() + 1]).unwrap()).unwrap();
    pad_groups(
        stream,
        Guarded::new(stream, &x, placement).view(),
        groups,
        multiple,
        padded.view_mut(),
        &mut padded_groups,
    )
    .unwrap();
    unpad_groups(stream, padded.view(), groups, multiple, back.view_mut()).unwrap();
    identical(&padded.download(), &wanted).in_case(&case);
    identical(&back.download(), &wanted_back).in_case(&case);
    let offsets = |groups: &Groups| stream.clone_dtoh(groups.offsets()).unwrap();
    assert_eq!(
        offsets(&padded_groups),
        offsets(&Groups::from_sizes(stream, &padded_sizes).unwrap()),
        "{case}"
    );
}

#[test]
#[ignore = "needs a GPU"]
fn groups_on_the_device() {
    cases::routings().into_par_iter().enumerate().for_each(|(index, (rows, sizes))| {
        let stream = gpu();
        let mut groups = Groups::from_sizes(&stream, &sizes).unwrap();
        for (cols, multiple) in [(0, 16), (1, 7), (8, 1), (256, 128), (1025, 16)] {
            round_trip(
                &stream,
                Shape::new(DTYPES[index % 7], rows, cols),
                &groups,
                &sizes,
                multiple,
                Placement::ALL[(index + cols) % 3],
            );
        }
        assert!(!groups.take_fault(&stream).unwrap());
    });
}

/// Large dense matrices are copied as runs of bytes. These have runs under 16 bytes too, and start anywhere.
#[test]
#[ignore = "needs a GPU"]
fn dense_rows_of_odd_widths_at_any_address() {
    let kinds = [(DType::E4M3, 1), (DType::E4M3, 16), (DType::BF16, 13), (DType::F32, 1), (DType::F32, 6)];
    kinds.into_par_iter().for_each(|(dtype, cols)| {
        let sizes = [1, 0, 2, (5 << 20) / dtype.bytes(cols), 3, 1, 1, 0, 32_768, 5, 777];
        let (stream, shape) = (gpu(), Shape::new(dtype, sizes.iter().sum::<usize>() + 9, cols));
        let groups = Groups::from_sizes(&stream, &sizes).unwrap();
        for placement in [Placement::Dense, Placement::Offset] {
            for multiple in [1, 7, 128] {
                round_trip(&stream, shape, &groups, &sizes, multiple, placement);
            }
            tensor_round_trip(&stream, shape, 40_001, placement);
            list_round_trip(&stream, dtype, &sizes.map(|rows| (rows, cols)), 1, placement);
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn thousands_of_groups() {
    let (stream, (rows, sizes)) = (gpu(), cases::crowded_routing());
    let mut groups = Groups::from_sizes(&stream, &sizes).unwrap();
    for (cols, multiple) in [(0, 16), (3, 1), (512, 16), (515, 16)] {
        round_trip(&stream, Shape::new(DType::BF16, rows, cols), &groups, &sizes, multiple, Placement::Dense);
    }
    assert!(!groups.take_fault(&stream).unwrap());
}

#[test]
#[ignore = "needs a GPU"]
fn bad_offsets_are_clamped_and_flagged() {
    let stream = gpu();
    for (offsets, mended) in cases::bad_offsets() {
        let mut groups = Groups::from_offsets(stream.clone_htod(&offsets).unwrap()).unwrap();
        round_trip(
            &stream,
            Shape::new(DType::BF16, cases::BAD_OFFSET_ROWS, 64),
            &groups,
            &mended,
            16,
            Placement::Dense,
        );
        assert!(groups.take_fault(&stream).unwrap(), "{offsets:?}");
        assert!(!groups.take_fault(&stream).unwrap());
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_graph_follows_the_routing() {
    let stream = gpu();
    let x = random_bytes(Shape::new(DType::BF16, 256, 64), 4);
    let mut wanted = poison(Shape { rows: padded_capacity(256, 2, 48).unwrap(), ..x.shape() });
    let (input, mut out) = (
        Guarded::new(&stream, &x, Placement::Dense),
        Guarded::poisoned(&stream, wanted.shape(), Placement::Dense),
    );
    let [mut groups, mut padded] = [(); 2].map(|()| Groups::from_sizes(&stream, &[128, 128]).unwrap());
    let mut call = || pad_groups(&stream, input.view(), &groups, 48, out.view_mut(), &mut padded);
    warm_up(&mut call).unwrap();
    let graph = capture(&stream, call).unwrap();
    identical(&out.download(), &wanted).in_case("neither a warm-up nor a capture writes");

    groups.set_sizes(&stream, &[0, 256]).unwrap();
    graph.launch().unwrap();
    reference::pad_groups(&x, &[0, 256], 48, &mut wanted).unwrap();
    identical(&out.download(), &wanted).in_case("replay");
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tensors_are_exact_to_the_last_row() {
    let (stream, (rows, cols)) = (gpu(), cases::HUGE);
    let x = device_normal(&stream, rows, cols).unwrap();
    let groups = Groups::from_sizes(&stream, &[rows]).unwrap();
    for grouped in [false, true] {
        let mut padded = device_normal(&stream, rows + 15, cols).unwrap();
        let mut back = DeviceTensor::zeros(&stream, x.shape()).unwrap();
        if grouped {
            pad_groups(
                &stream,
                x.view(),
                &groups,
                16,
                padded.view_mut(),
                &mut Groups::from_sizes(&stream, &[0]).unwrap(),
            )
            .unwrap();
            unpad_groups(&stream, padded.view(), &groups, 16, back.view_mut()).unwrap();
        } else {
            pad(&stream, x.view(), padded.view_mut()).unwrap();
            unpad(&stream, padded.view(), back.view_mut()).unwrap();
        }
        for start in (0..rows).step_by(4096) {
            let [x, padded, back] =
                [&x, &padded, &back].map(|t| download_block(&stream, t, start..start + 1, 0..cols).unwrap());
            assert!(x == padded && x == back, "row {start}");
        }
        assert!(
            download_block(&stream, &padded, rows..rows + 15, 0..cols)
                .unwrap()
                .bytes()
                .iter()
                .all(|&byte| byte == 0)
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_input_is_refused_with_the_output_untouched() {
    let stream = gpu();
    let tensor =
        |dtype, rows, cols| Guarded::poisoned(&stream, Shape::new(dtype, rows, cols), Placement::Dense);
    let (mut out, zeros) = (tensor(DType::BF16, 32, 8), stream.alloc_zeros::<bf16>(40 * 8).unwrap());
    let x = |rows, cols| Tensor::new(&zeros, rows, cols).unwrap();
    let [groups, mut other] = [&[10, 20][..], &[0]].map(|sizes| Groups::from_sizes(&stream, sizes).unwrap());

    assert_refused(pad(&stream, x(40, 8), out.view_mut()), "out", Rule::Shape);
    assert_refused(pad(&stream, x(8, 4), out.view_mut()), "out", Rule::Shape);
    assert_refused(unpad(&stream, x(8, 8), out.view_mut()), "out", Rule::Shape);
    assert_refused(pad(&stream, tensor(DType::F16, 8, 8).view(), out.view_mut()), "out", Rule::DType);
    assert_refused(
        pad_groups(&stream, x(30, 8), &groups, 16, out.view_mut(), &mut other),
        "out",
        Rule::Shape,
    );
    assert_refused(
        pad_groups(&stream, x(30, 8), &groups, 0, out.view_mut(), &mut other),
        "multiple",
        Rule::Value,
    );
    assert_refused(
        pad_groups(&stream, x(30, 8), &groups, 2, out.view_mut(), &mut other),
        "padded",
        Rule::Shape,
    );
    let two = List::new(&stream, [x(1, 8); 2]).unwrap();
    assert_refused(
        pad_list(&stream, &two, &mut List::new(&stream, [out.view_mut()]).unwrap()),
        "out",
        Rule::Shape,
    );
    // SAFETY: the address is refused before it is used.
    let odd = unsafe { Tensor::from_raw(0x1001, Shape::new(DType::BF16, 8, 8), 8) }.unwrap();
    assert_refused(pad(&stream, odd, out.view_mut()), "x", Rule::Memory);
    assert_eq!(out.download(), poison(Shape::new(DType::BF16, 32, 8)));
}

#[test]
#[ignore = "needs a GPU"]
fn new_threads_race_for_a_cold_kernel() {
    let x = random_bytes(Shape::new(DType::F32, 50, 2), 5);
    let setups: Vec<_> = (0..16)
        .map(|_| gpu())
        .map(|s| {
            (DeviceTensor::upload(&s, &x).unwrap(), Guarded::poisoned(&s, x.shape(), Placement::Dense), s)
        })
        .collect();
    std::thread::scope(|scope| {
        for (input, mut out, stream) in setups {
            let x = &x;
            scope.spawn(move || {
                pad(&stream, input.view(), out.view_mut()).unwrap();
                assert_eq!(&out.download(), x);
            });
        }
    });
}

#[test]
#[ignore = "needs a GPU"]
fn cudarc_orders_two_streams_through_views_and_lists() {
    let first = tracked_gpu();
    let second = first.fork().unwrap();
    let (rows, cols) = (8192, 2048);
    let values: Vec<f32> = (0..=rows * cols).map(|i| i as f32).collect();
    let x = first.clone_htod(&values).unwrap();
    let [mut middle, mut last] = [(); 2].map(|()| first.alloc_zeros::<f32>(rows * cols).unwrap());

    let shifted = x.slice(1..);
    let inputs = List::new(&first, [Tensor::new(&shifted, rows, cols).unwrap()]).unwrap();
    let mut outputs = List::new(&first, [TensorMut::new(&mut middle, rows, cols).unwrap()]).unwrap();
    warm_up(|| pad(&second, outputs.items()[0].view(), TensorMut::new(&mut last, rows, cols)?)).unwrap();
    pad_list(&first, &inputs, &mut outputs).unwrap();
    pad(&second, outputs.items()[0].view(), TensorMut::new(&mut last, rows, cols).unwrap()).unwrap();
    assert!(first.clone_dtoh(&last).unwrap() == values[1..]);
}
