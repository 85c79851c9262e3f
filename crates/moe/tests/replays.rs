//! Many steps under many routings. The one test has a process to itself, so that it can watch the device's memory pool.

#[path = "moe/problem.rs"]
mod problem;

mod gpu {
    use fusewire_moe::*;
    use fusewire_testkit::compare::{FP8_LAYER_ERROR, LAYER_ERROR};
    use fusewire_testkit::*;
    use rayon::prelude::*;

    use crate::problem::{Buffers, Problem, judge, random_ids};

    #[test]
    #[ignore = "needs a GPU"]
    fn replays_and_direct_calls_follow_the_routing_repeat_and_leak_nothing() {
        const ROUTINGS: usize = 50;
        let base = Problem::new(DType::BF16, 256, 2, 4, 128, 64);
        let ids = |seed: usize| match seed {
            0 => vec![-1; 512],
            1 => vec![3; 512],
            _ => random_ids(512, 4, seed as u64),
        };
        let problems: Vec<Problem> =
            (0..ROUTINGS).map(|seed| Problem { ids: ids(seed), ..base.clone() }).collect();
        let wanted: Vec<_> = problems.par_iter().map(Problem::exact).collect();

        for (fp8, bound) in [(false, LAYER_ERROR), (true, FP8_LAYER_ERROR)] {
            let at_first = allocated_bytes(&gpu()).unwrap();
            let mut buffers = Buffers::new(&base, fp8, Placement::Dense);
            let stream = buffers.stream.clone();
            buffers.step(false).unwrap();
            let graph = capture(&stream, || buffers.step(false)).unwrap();
            let (when_warm, mut firsts) = (allocated_bytes(&stream).unwrap(), vec![None; ROUTINGS]);
            for step in 0..1200 {
                // The order shifts with every lap, so that a routing follows different ones.
                let index = (step + step / ROUTINGS * (step % 7)) % ROUTINGS;
                stream.memcpy_htod(&problems[index].ids, &mut buffers.ids).unwrap();
                // A replay runs none of the host's code, so only a direct call could leak.
                if step % 6 == 5 {
                    buffers.step(false).unwrap();
                } else {
                    graph.launch().unwrap();
                }
                let results = buffers.outputs.each_ref().map(Guarded::download);
                let first = firsts[index].get_or_insert_with(|| {
                    judge(&buffers.results(), &wanted[index], bound, &format!("routing {index}, FP8 {fp8}"));
                    results.clone()
                });
                assert!(results == *first, "step {step} differs from the first under routing {index}");
            }
            assert!(!buffers.routing.take_fault(&stream).unwrap());
            assert!(when_warm > at_first, "the pool does not count the buffers");
            assert_eq!(allocated_bytes(&stream).unwrap(), when_warm, "the steps leak");
            drop((graph, buffers));
            assert_eq!(allocated_bytes(&stream).unwrap(), at_first, "the first step or the routing leaks");
        }
    }
}
