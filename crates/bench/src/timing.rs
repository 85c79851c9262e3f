//! The timing method, which is the peers' too.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fusewire_core::cudarc::driver::{CudaGraph, CudaStream, sys};
use fusewire_core::open_gpu;
use fusewire_testkit::{capture, gpu};

use crate::jobs::Job;

/// A stream that can be captured, or the reason why there is none.
pub fn stream() -> Result<Arc<CudaStream>> {
    let _context = open_gpu(0)?;
    Ok(gpu())
}

/// One job for each set of buffers, captured in one graph.
pub struct Rotation {
    graph: CudaGraph,
    jobs: Vec<Box<dyn Job>>,
    stream: Arc<CudaStream>,
}

impl Rotation {
    /// Builds enough jobs that move `bytes` each to stay out of L2: about 1 GiB, and from 2 to 32 of them.
    pub fn new(
        stream: &Arc<CudaStream>,
        bytes: usize,
        build: impl Fn() -> Result<Box<dyn Job>>,
    ) -> Result<Self> {
        Self::of(
            stream,
            (0..((1 << 30) / bytes.max(1)).clamp(2, 32)).map(|_| build()).collect::<Result<_>>()?,
        )
    }

    /// Captures `jobs`. They are only warmed up before that, so what they hold later comes from the graph.
    pub fn of(stream: &Arc<CudaStream>, mut jobs: Vec<Box<dyn Job>>) -> Result<Self> {
        let mut launch_all = || jobs.iter_mut().try_for_each(|job| job.launch(stream));
        fusewire_core::warm_up(&mut launch_all)?;
        Ok(Self { graph: capture(stream, launch_all)?, jobs, stream: stream.clone() })
    }

    /// The jobs in the graph.
    pub fn jobs(&self) -> &[Box<dyn Job>] {
        &self.jobs
    }

    /// The time of one job, over `replays` replays that follow an untimed one.
    pub fn replay(&self, replays: u64) -> Result<Duration> {
        let record = || self.stream.record_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        self.graph.launch()?;
        let start = record()?;
        (0..replays).try_for_each(|_| self.graph.launch())?;
        let milliseconds = start.elapsed_ms(&record()?)?;
        Ok(Duration::from_secs_f64(f64::from(milliseconds) / 1e3 / self.jobs.len() as f64))
    }

    /// Nine times in microseconds, sorted. Each follows a pause, so that the power limit does not build up.
    pub fn microseconds(&self) -> Result<[f64; 9]> {
        let mut times = [0.0; 9];
        for time in &mut times {
            std::thread::sleep(Duration::from_millis(30));
            *time = self.replay(1)?.as_secs_f64() * 1e6;
        }
        times.sort_by(f64::total_cmp);
        Ok(times)
    }

    /// Holds what the last job of the graph wrote against the reference.
    pub fn check(&self) -> Result<()> {
        self.jobs.last().map_or(Ok(()), |job| job.check(&self.stream))
    }
}
