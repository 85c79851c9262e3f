use fusewire_moe::*;
use fusewire_testkit::compare::{self, FP8_LAYER_ERROR, Judge, LAYER_ERROR, assert_refused};
use fusewire_testkit::*;
use rayon::prelude::*;

use crate::problem::{Buffers, Problem, judge, random_ids};
use crate::recipe::in_fp8;
use crate::widened;

/// Tokens, choices and experts.
const ROUTINGS: &[[usize; 3]] =
    &[[0, 2, 3], [1, 1, 1], [5, 7, 2], [333, 3, 8], [1025, 8, 129], [20_011, 2, 1025]];

#[test]
#[ignore = "needs a GPU"]
fn the_routing_is_the_references_and_flags_bad_ids() {
    let stream = gpu();
    for &[tokens, top_k, experts] in ROUTINGS {
        let mut routing = Routing::new(&stream, tokens, top_k, experts).unwrap();
        let gates: Vec<f32> = (0..tokens * top_k).map(|pair| pair as f32).collect();
        for last in [0, experts as i32, -1, -2, i32::MIN, i32::MAX] {
            let mut ids = random_ids(tokens * top_k, experts, last as u64);
            ids.iter_mut().rev().take(1).for_each(|id| *id = last);
            routing
                .update(&stream, &stream.clone_htod(&ids).unwrap(), &stream.clone_htod(&gates).unwrap())
                .unwrap();

            let wanted = reference::Routing::new(&ids, &gates, top_k, experts).unwrap();
            let offsets = stream.clone_dtoh(routing.groups().offsets()).unwrap();
            let sizes: Vec<usize> = offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect();
            assert!(offsets[0] == 0 && sizes == wanted.sizes, "{tokens} tokens");
            assert!(
                stream.clone_dtoh(routing.choice_rows()).unwrap() == wanted.choice_rows,
                "{tokens} tokens"
            );
            assert!(stream.clone_dtoh(routing.row_tokens()).unwrap() == wanted.row_tokens, "{tokens} tokens");
            assert!(stream.clone_dtoh(routing.row_gates()).unwrap() == wanted.row_gates, "{tokens} tokens");
            assert_eq!(routing.take_fault(&stream).unwrap(), wanted.fault, "{tokens} tokens, last id {last}");
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn dispatch_and_combine_are_the_references_and_leave_spare_rows_alone() {
    let stream = gpu();
    for &[tokens, top_k, experts] in &ROUTINGS[..4] {
        let Problem { ids, gates, .. } = Problem::new(DType::BF16, tokens, top_k, experts, 0, 0);
        let wanted = reference::Routing::new(&ids, &gates, top_k, experts).unwrap();
        let mut routing = Routing::new(&stream, tokens, top_k, experts).unwrap();
        routing
            .update(&stream, &stream.clone_htod(&ids).unwrap(), &stream.clone_htod(&gates).unwrap())
            .unwrap();
        for (&dtype, cols) in DType::WIDE.iter().flat_map(|dtype| [0, 43, 264].map(|cols| (dtype, cols))) {
            let mut y = normal(Shape::new(dtype, ids.len(), cols), 1);
            y.row_bytes_mut(wanted.sizes.iter().sum()..ids.len()).fill(0xFF);
            for (placement, gated) in Placement::ALL.into_iter().zip([true, false, true]) {
                let mut out = Guarded::poisoned(&stream, Shape::new(dtype, tokens, cols), placement);
                let rows = Guarded::new(&stream, &y, placement);
                Combine::new(rows.view(), &routing).gated(gated).run(&stream, out.view_mut()).unwrap();
                compare::identical(&out.download(), &wanted.combine(&y, gated).unwrap()).in_case(y.shape());

                let (mut routed, mut copied) =
                    (Guarded::poisoned(&stream, y.shape(), placement), poison(y.shape()));
                dispatch(&stream, out.view(), &routing, routed.view_mut()).unwrap();
                wanted.dispatch(&out.download(), &mut copied).unwrap();
                compare::identical(&routed.download(), &copied).in_case(y.shape());
            }
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn huge_tokens_go_there_and_back() {
    let (stream, (rows, cols)) = (gpu(), cases::HUGE);
    let (y, mut routing) =
        (device_normal(&stream, rows, cols).unwrap(), Routing::new(&stream, rows, 1, 1).unwrap());
    let (ids, gates) =
        (stream.alloc_zeros::<i32>(rows).unwrap(), stream.clone_htod(&vec![1.0f32; rows]).unwrap());
    routing.update(&stream, &ids, &gates).unwrap();
    let mut out = DeviceTensor::zeros(&stream, y.shape()).unwrap();
    let mut routed = DeviceTensor::zeros(&stream, y.shape()).unwrap();
    dispatch(&stream, y.view(), &routing, routed.view_mut()).unwrap();
    Combine::new(routed.view(), &routing).run(&stream, out.view_mut()).unwrap();
    let [got, wanted] =
        [&out, &y].map(|tensor| download_block(&stream, tensor, rows - 2..rows, 0..cols).unwrap());
    compare::identical(&got, &wanted).in_case("the last tokens");
}

#[test]
#[ignore = "needs a GPU"]
fn outputs_and_gradients_agree_with_fp64() {
    use Placement::{Dense, Shifted, Strided};
    // The first two fuse the SwiGLU, in high tiles and in low. The third cannot, and the fourth cannot use TMA.
    let shapes = [
        ([700, 4, 5, 256, 192], Dense),
        ([30, 2, 9, 136, 64], Strided),
        ([200, 2, 3, 144, 72], Dense),
        ([150, 3, 4, 131, 67], Shifted),
        ([0, 2, 3, 64, 64], Dense),
        ([9, 2, 3, 0, 64], Dense),
        ([9, 2, 3, 64, 0], Dense),
    ];
    let kinds = [(DType::BF16, false), (DType::F16, false), (DType::BF16, true)];
    let cases: Vec<_> = shapes.into_iter().flat_map(|shape| kinds.map(|kind| (shape, kind))).collect();
    cases.into_par_iter().for_each(
        |case @ (([tokens, top_k, experts, hidden, inner], placement), (dtype, fp8))| {
            let problem = Problem::new(dtype, tokens, top_k, experts, hidden, inner);
            let mut buffers = Buffers::new(&problem, fp8, placement);
            buffers.step(false).unwrap();
            // With a few tokens, one FP8 code decides a whole row of a weight's gradient, so nothing averages out.
            let (results, few) = (buffers.results(), tokens * top_k < 16 * experts);
            if fp8 {
                let bound = if few { FP8_LAYER_ERROR } else { FP8_LAYER_ERROR / 3.0 };
                judge(
                    &results,
                    &in_fp8(&problem).each_ref().map(widened),
                    bound,
                    &format!("{case:?} against the recipe"),
                );
            }
            if !(fp8 && few) {
                judge(
                    &results,
                    &problem.exact(),
                    if fp8 { FP8_LAYER_ERROR } else { LAYER_ERROR },
                    &format!("{case:?}"),
                );
            }
            assert!(!buffers.routing.take_fault(&buffers.stream).unwrap());
        },
    );
}

#[test]
#[ignore = "needs a GPU"]
fn weight_gradients_accumulate_in_f32() {
    let problem = Problem::new(DType::BF16, 300, 2, 4, 128, 64);
    let (mut buffers, mut wanted) = (Buffers::new(&problem, false, Placement::Dense), problem.exact());
    for (index, stack) in [(3, &problem.up), (4, &problem.down)] {
        let shape = Shape { dtype: DType::F32, ..stack.shape() };
        buffers.outputs[index] = Guarded::poisoned(&buffers.stream, shape, Placement::Dense);
    }
    buffers.step(false).unwrap();
    buffers.step(true).unwrap();
    wanted[3..].iter_mut().flatten().for_each(|value| *value *= 2.0);
    judge(&buffers.results(), &wanted, LAYER_ERROR, "two steps");
}

#[test]
#[ignore = "needs a GPU"]
fn deferring_the_gradient_of_up_changes_only_its_precision() {
    let problem = Problem::new(DType::BF16, 300, 2, 4, 128, 64);
    for fp8 in [false, true] {
        let [mut whole, mut deferred] = [(); 2].map(|()| Buffers::new(&problem, fp8, Placement::Dense));
        let dproduct = |rows| {
            Some(Guarded::poisoned(&deferred.stream, Shape::new(DType::BF16, rows, 128), Placement::Strided))
        };
        let (short, right) = (dproduct(599), dproduct(600));
        deferred.dproduct = short;
        assert_refused(deferred.step(false), "dproduct", Rule::Shape);
        deferred.dproduct = right;
        whole.step(false).and(deferred.step(false)).unwrap();
        let (got, wanted) = (deferred.results(), whole.results());
        assert_eq!([0, 1, 2, 3, 4].map(|i| got[i] == wanted[i]), [true, true, true, !fp8, true]);
        judge(&got, &problem.exact(), if fp8 { FP8_LAYER_ERROR } else { LAYER_ERROR }, "deferred");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_nan_token_spoils_only_its_own_experts() {
    let mut problem = Problem::new(DType::BF16, 200, 1, 4, 128, 64);
    let wanted = problem.exact();
    let [routed, left_out] =
        [true, false].map(|routed| problem.ids.iter().position(|&id| (id >= 0) == routed).unwrap());
    for token in [routed, left_out] {
        problem.x.row_bytes_mut(token..token + 1).fill(0xFF);
    }
    for fp8 in [false, true] {
        let mut buffers = Buffers::new(&problem, fp8, Placement::Dense);
        buffers.step(false).unwrap();
        let [y, _, _, dup, _] = buffers.results();
        let spoilt = |tensor: &HostTensor, rows: usize| -> Vec<usize> {
            let pieces = 0..tensor.shape().rows / rows;
            pieces.filter(|i| tensor.rows(i * rows..(i + 1) * rows).values().any(f32::is_nan)).collect()
        };
        assert_eq!((spoilt(&y, 1), spoilt(&dup, 128)), (vec![routed], vec![problem.ids[routed] as usize]));
        compare::rows_within(&y.rows(100..200), &wanted[0][100 * 128..], FP8_LAYER_ERROR).unwrap();
    }
}

#[test]
#[ignore = "needs a GPU"]
fn bad_input_is_refused_with_the_outputs_untouched() {
    let stream = gpu();
    let tensor = |dtype, rows, cols| DeviceTensor::zeros(&stream, Shape::new(dtype, rows, cols)).unwrap();
    let bf16 = |rows, cols| tensor(DType::BF16, rows, cols);
    assert_refused(Routing::new(&stream, usize::MAX, 2, 2), "tokens", Rule::Limit);
    assert_refused(Routing::new(&stream, 4, 2, 0), "experts", Rule::Value);
    let mut routing = Routing::new(&stream, 4, 2, 2).unwrap();
    let (ids, mut floats) = (stream.alloc_zeros::<i32>(8).unwrap(), stream.alloc_zeros::<f32>(8).unwrap());
    assert_refused(routing.update(&stream, &ids.slice(1..), &floats), "ids", Rule::Shape);
    routing.update(&stream, &ids, &floats).unwrap();

    let (x, up, down) = (bf16(4, 16), bf16(2 * 2 * 32, 16), bf16(2 * 16, 32));
    assert_refused(Layer::new(&routing, up.view(), up.view()), "up", Rule::Shape);
    assert_refused(Layer::new(&routing, up.view(), tensor(DType::F16, 32, 32).view()), "down", Rule::DType);
    let mut outputs = [&x, &up, &down].map(|like| Guarded::poisoned(&stream, like.shape(), Placement::Dense));
    let [out, dup, ddown] = &mut outputs;
    assert_refused(Combine::new(x.view(), &routing).run(&stream, out.view_mut()), "y", Rule::Shape);

    // The backward pass finds out only at its second dgrad that `up` has no columnwise part.
    let codes = |stack: &DeviceTensor, directions| {
        Quantized::zeros(&stream, weights_layout(stack.shape(), 2).unwrap(), directions).unwrap()
    };
    let (up_codes, down_codes) = (codes(&up, &[Direction::Rowwise]), codes(&down, Direction::BOTH));
    assert_refused(
        Layer::new(&routing, up_codes.view(), tensor(DType::E4M3, 32, 32).view()),
        "down",
        Rule::DType,
    );
    let per_tensor =
        Layout::grouped(down_codes.layout().shape(), Scaling::PerTensor, Grouping::Stacked(2)).unwrap();
    let mut per_tensor = Quantized::zeros(&stream, per_tensor, Direction::BOTH).unwrap();
    assert_refused(quantize_weights(&stream, down.view(), per_tensor.view_mut()), "out", Rule::Value);
    assert_eq!(
        Layer::new(&routing, up_codes.view(), per_tensor.view()).unwrap_err().to_string(),
        "down is E4M3 [32, 32] with PerTensor scales, in a stack of 2, \
         but must be E4M3 [32, 32] with Block128x128 scales, in a stack of 2"
    );
    let layer = Layer::new(&routing, up_codes.view(), down_codes.view()).unwrap();
    let (mut saved, mut workspace) = (layer.saved(&stream).unwrap(), layer.workspace(&stream).unwrap());
    assert_refused(
        layer.forward(&stream, up.view(), out.view_mut(), &mut saved, &mut workspace),
        "x",
        Rule::Shape,
    );
    let short = layer.forward(&stream, x.view(), out.view_mut(), &mut saved.slice_mut(1..), &mut workspace);
    assert_refused(short, "saved", Rule::Shape);
    let mut longer = stream.alloc_zeros::<u8>(saved.len() + 1).unwrap();
    let odd = layer.forward(&stream, x.view(), out.view_mut(), &mut longer.slice_mut(1..), &mut workspace);
    assert_refused(odd, "saved", Rule::Memory);
    let gradients = Gradients::new(out.view_mut(), &mut floats, dup.view_mut(), ddown.view_mut());
    assert_refused(
        layer.backward(&stream, x.view(), x.view(), gradients, &saved, &mut workspace),
        "weights",
        Rule::Value,
    );
    outputs.iter().map(Guarded::download).for_each(|output| assert_eq!(output, poison(output.shape())));
}
