use std::fmt::Debug;
use std::sync::Arc;

use fusewire_grouped_gemm::reference::gather;
use fusewire_moe::cudarc::driver::CudaStream;
use fusewire_moe::*;
use fusewire_testkit::compare::{self, FP8_LAYER_ERROR, Judge, LAYER_ERROR, assert_refused};
use fusewire_testkit::*;
use fusewire_transpose::Cast;
use fusewire_transpose::reference::Quantize;
use rayon::prelude::*;

use crate::problem::{Buffers, Problem, judge, random_ids};
use crate::recipe::in_fp8;
use crate::widened;

/// Tokens, choices and experts.
const ROUTINGS: &[[usize; 3]] =
    &[[0, 2, 3], [1, 1, 1], [5, 7, 2], [333, 3, 8], [1025, 8, 129], [20_011, 2, 1025]];

fn assert_holds(
    routing: &mut Routing,
    stream: &Arc<CudaStream>,
    wanted: &reference::Routing,
    case: impl Debug,
) {
    let offsets = stream.clone_dtoh(routing.groups().offsets()).unwrap();
    let sizes: Vec<usize> = offsets.windows(2).map(|pair| (pair[1] - pair[0]) as usize).collect();
    assert!(offsets[0] == 0 && sizes == wanted.sizes, "{case:?}");
    assert!(stream.clone_dtoh(routing.choice_rows()).unwrap() == wanted.choice_rows, "{case:?}");
    assert!(stream.clone_dtoh(routing.row_tokens()).unwrap() == wanted.row_tokens, "{case:?}");
    assert!(stream.clone_dtoh(routing.row_gates()).unwrap() == wanted.row_gates, "{case:?}");
    assert_eq!(routing.take_fault(stream).unwrap(), wanted.fault, "{case:?}");
}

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
            assert_holds(&mut routing, &stream, &wanted, (tokens, last));
        }
    }
}

#[test]
#[ignore = "needs a GPU"]
fn i64_ids_and_gates_of_any_type_are_sorted_in_one_launch() {
    let stream = gpu();
    for &[tokens, top_k, experts] in ROUTINGS {
        let mut routing = Routing::new(&stream, tokens, top_k, experts).unwrap();
        // The low halves of the last three are an expert's id, or -1.
        let lasts = [0, -1, experts as i64, 1 << 32, i64::MIN, u32::MAX.into()];
        let kinds = DType::WIDE.iter().cycle().zip(Placement::ALL.into_iter().flat_map(|each| [each; 2]));
        for (last, (&dtype, placement)) in lasts.into_iter().zip(kinds) {
            let mut ids = Vec::from_iter(random_ids(tokens * top_k, experts, 1).into_iter().map(i64::from));
            ids.iter_mut().rev().take(1).for_each(|id| *id = last);
            let gates = normal(Shape::new(dtype, tokens, top_k), 2);
            let wanted = reference::Routing::from_router(&ids, &gates, experts).unwrap();

            let (ids, gates) = (stream.clone_htod(&ids).unwrap(), Guarded::new(&stream, &gates, placement));
            let mut update = || routing.update_from(&stream, &ids, gates.view());
            update().unwrap();
            assert_eq!(kernels_in(&capture(&stream, update).unwrap()).unwrap(), 1);
            assert_holds(&mut routing, &stream, &wanted, (tokens, last, dtype));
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
fn dispatched_codes_are_those_of_a_cast_that_gathers() {
    let stream = gpu();
    // The first has more choices than the threads that share a scale.
    for &[tokens, top_k, experts] in [[130, 19, 300]].iter().chain(&ROUTINGS[..5]) {
        let Problem { ids, gates, .. } = Problem::new(DType::BF16, tokens, top_k, experts, 0, 0);
        let sorted = reference::Routing::new(&ids, &gates, top_k, experts).unwrap();
        let mut routing = Routing::new(&stream, tokens, top_k, experts).unwrap();
        routing
            .update(&stream, &stream.clone_htod(&ids).unwrap(), &stream.clone_htod(&gates).unwrap())
            .unwrap();
        for cols in [0, 43, 304] {
            let x = of_every_magnitude(tokens, cols);
            let shape = Shape::new(DType::E4M3, ids.len(), cols);
            let layout = Layout::grouped(shape, Scaling::Block1x128, Grouping::Routed(experts)).unwrap();
            let (poison, mut wanted) =
                (poisoned_quantized(layout, Direction::BOTH), poisoned_quantized(layout, Direction::BOTH));
            let rows = gather(&x, &sorted.row_tokens);
            Quantize::new(&rows, DType::BF16)
                .groups(&sorted.sizes)
                .propagate_infinity(true)
                .run(&mut wanted)
                .unwrap();

            for placement in Placement::ALL {
                let x = Guarded::new(&stream, &x, placement);
                let [mut dispatched, mut cast] =
                    [(); 2].map(|()| GuardedQuantized::new(&stream, &poison, placement));
                dispatch_codes(&stream, x.view(), &routing, dispatched.view_mut()).unwrap();
                let gathering = Cast::new(x.view()).groups(routing.groups()).gather(routing.row_tokens());
                gathering.propagate_infinity(true).run(&stream, cast.view_mut()).unwrap();
                compare::same_quantized(&dispatched.download(), &wanted)
                    .in_case(format!("{layout}, {placement:?}"));
                assert!(dispatched.download() == cast.download(), "{layout}, {placement:?}");
            }
        }
    }
}

/// Tokens from subnormal to huge, with a few zeros and values that are not finite.
fn of_every_magnitude(tokens: usize, cols: usize) -> HostTensor {
    let x = normal(Shape::new(DType::BF16, tokens, cols), 1);
    HostTensor::from_fn(x.shape(), |token, col| match (token % 41, col % 131) {
        (7, _) => 0.0,
        (9, 3) => f32::NEG_INFINITY,
        (11, 5) | (13, _) => f32::NAN,
        (17, _) => x.get(token, col) * 1e-39,
        (19, 0..20) => x.get(token, col) * 1e37,
        _ => x.get(token, col) * (1 << (col % 7)) as f32,
    })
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
fn experts_so_wide_that_their_tokens_are_copied_agree_with_fp64() {
    let problem = Problem::new(DType::BF16, 300, 2, 4, 128, 1024);
    let mut buffers = Buffers::new(&problem, false, Placement::Strided);
    buffers.step(false).unwrap();
    judge(&buffers.results(), &problem.exact(), LAYER_ERROR, "copied");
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
