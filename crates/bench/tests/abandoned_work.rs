//! The sequence that hangs an H100 with driver 580 if every launch is a dependent launch: the first wait of the
//! GEMM's second stream never returns. Loops of small launches do not bring that out, so keep the sizes and the order.

mod gpu {
    use anyhow::Result;
    use fusewire_bench::jobs::{self, Stream};
    use fusewire_bench::{foreign, workloads};
    use fusewire_testkit::{gpu, tracked_gpu};

    const WORKLOADS: [&str; 6] = [
        "pad/decode",
        "cast_transpose/2048x12288",
        "dbias/2048x12288",
        "multi_cast_transpose/qwen3",
        "rht16_columns/16384x7168",
        "fprop/decode",
    ];

    /// Bursts of calls, the last of which is left in the queue.
    fn abandon(stream: &Stream, mut call: impl FnMut() -> Result<()>) -> Result<()> {
        (0..31).try_for_each(|_| {
            stream.synchronize()?;
            (0..50).try_for_each(|_| call())
        })
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn streams_go_with_their_buffers_while_long_kernels_are_queued() -> Result<()> {
        let mut chosen = workloads::load(None)?;
        chosen.retain(|workload| WORKLOADS.contains(&workload.name.as_str()));
        assert_eq!(chosen.len(), WORKLOADS.len());
        for workload in &chosen {
            for backend in jobs::backends(workload) {
                let bystander = gpu();
                abandon(&bystander, foreign::bare_launcher(&bystander)?)?;
                for new_stream in [gpu, tracked_gpu] {
                    let stream = new_stream();
                    let mut job = jobs::build(&stream, workload, backend)?;
                    abandon(&stream, || Ok(job.launch(&stream)?))?;
                }
            }
        }
        let stream = gpu();
        let mut job = jobs::build(&stream, &chosen[0], "fusewire")?;
        job.launch(&stream)?;
        job.check(&stream)
    }
}
