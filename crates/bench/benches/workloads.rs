//! The workloads under criterion, timed by CUDA events.

use criterion::{Criterion, Throughput};
use fusewire_bench::timing::{self, Rotation};
use fusewire_bench::{jobs, workloads};

fn main() -> anyhow::Result<()> {
    let stream = match timing::stream() {
        Ok(stream) => stream,
        Err(reason) => {
            println!("skipped: {reason}");
            return Ok(());
        }
    };
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    for workload in &workloads::load(None)? {
        let bytes = workload.least_bytes()?;
        let mut group = criterion.benchmark_group(&workload.name);
        group.throughput(if workload.is_gemm() {
            Throughput::Elements(workload.flops()? as u64)
        } else {
            Throughput::Bytes(bytes as u64)
        });
        for &backend in jobs::backends(workload) {
            // Built on first use, so that a filter also saves the set-up.
            let build = || {
                Rotation::new(&stream, bytes, || jobs::build(&stream, workload, backend))
                    .expect("the workload runs")
            };
            let mut rotation: Option<Rotation> = None;
            group.bench_function(backend, |bencher| {
                let rotation = rotation.get_or_insert_with(build);
                bencher.iter_custom(|replays| rotation.replay(replays).expect("the graph replays"));
            });
            rotation.iter().try_for_each(Rotation::check)?;
        }
    }
    criterion.final_summary();
    Ok(())
}
