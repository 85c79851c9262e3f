//! The backward pass computes the gradients that are asked for, and no others.

mod gpu {
    use fusewire_moe::*;
    use fusewire_testkit::compare::{self, Judge, assert_refused};
    use fusewire_testkit::*;

    use crate::problem::{Buffers, NAMES, Problem};

    fn problem() -> Problem {
        Problem::new(DType::BF16, 300, 2, 4, 128, 64)
    }

    /// Buffers that ask for some of `dx`, `dgates`, `dup` and `ddown`.
    fn asking(problem: &Problem, asked: [bool; 4], fp8: bool, frozen: bool, dgates: DType) -> Buffers {
        let mut buffers = Buffers::with_frozen(problem, fp8, Placement::Dense, frozen);
        let shape = Shape::new(dgates, problem.x.shape().rows, problem.top_k);
        buffers.outputs[2] = Guarded::poisoned(&buffers.stream, shape, Placement::Shifted);
        buffers.asked = Some(asked);
        buffers
    }

    fn all_results(problem: &Problem, fp8: bool) -> [HostTensor; 5] {
        let mut buffers = Buffers::new(problem, fp8, Placement::Dense);
        buffers.step(false).unwrap();
        buffers.results()
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn each_is_the_same_whichever_others_are_asked_for() {
        let problem = problem();
        for fp8 in [false, true] {
            let wanted = all_results(&problem, fp8);
            let subsets = (0..16).map(|bits| [1, 2, 4, 8].map(|bit| bits & bit != 0));
            let of_frozen = subsets.clone().take(4).map(|asked| (asked, true));
            for (asked, frozen) in subsets.map(|asked| (asked, false)).chain(of_frozen) {
                let mut buffers = asking(&problem, asked, fp8, frozen, DType::F32);
                buffers.step(false).unwrap();
                let is_written = [true].into_iter().chain(asked);
                for (index, (got, is_written)) in buffers.results().iter().zip(is_written).enumerate() {
                    let wanted = if is_written { &wanted[index] } else { &poison(got.shape()) };
                    assert!(
                        got.bytes() == wanted.bytes(),
                        "{} of {asked:?}, FP8 {fp8}, frozen {frozen}",
                        NAMES[index]
                    );
                }
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn what_is_not_asked_for_is_not_launched() {
        let problem = problem();
        let launches = |asked: [u8; 4], fp8| {
            let mut buffers = asking(&problem, asked.map(|flag| flag == 1), fp8, false, DType::BF16);
            buffers.step(false).unwrap();
            kernels_in(&capture(&buffers.stream.clone(), || buffers.step(false)).unwrap()).unwrap()
        };
        let saved_without = |fp8| {
            let all = launches([1, 1, 1, 1], fp8);
            [[0, 1, 1, 1], [1, 0, 1, 1], [1, 1, 0, 1], [1, 1, 1, 0]].map(|asked| all - launches(asked, fp8))
        };
        // `dx` is a dgrad and a combine. In FP8, each wgrad also has a cast to itself, at this inner size.
        assert_eq!([false, true].map(saved_without), [[2, 1, 1, 1], [2, 1, 2, 2]]);
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn frozen_experts_refuse_their_gradients() {
        for (asked, name) in [([true, true, true, false], "dup"), ([true, true, false, true], "ddown")] {
            let mut buffers = asking(&problem(), asked, false, true, DType::F32);
            assert_refused(buffers.step(false), name, Rule::Value);
            buffers.results()[1..].iter().for_each(|output| assert!(*output == poison(output.shape())));
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn the_gates_gradient_is_rounded_once_to_its_type() {
        let problem = problem();
        let in_f32 = &all_results(&problem, false)[2];
        for dtype in [DType::BF16, DType::F16] {
            let mut buffers = asking(&problem, [false, true, false, false], false, false, dtype);
            buffers.step(false).unwrap();
            let got = &buffers.results()[2];
            let wanted = HostTensor::from_fn(got.shape(), |token, choice| {
                in_f32.get(0, token * problem.top_k + choice)
            });
            compare::identical(got, &wanted).in_case(dtype);
        }
    }
}
