//! The assembler's report.

/// What the kernels of one compilation take from an SM. Each figure is that of the kernel that takes the most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The registers of a thread.
    pub registers: u32,
    /// The static shared memory of a block.
    pub shared_bytes: u32,
    /// The bytes of registers that a thread stores to local memory.
    pub spill_bytes: u32,
    /// Whether the assembler had to make wgmma instructions wait for one another.
    pub serialised_wgmma: bool,
}

impl Usage {
    /// Reads what `ptxas -v` prints, through nvcc or NVRTC.
    pub fn parse(log: &str) -> Self {
        let most = |unit: &str| {
            let number_before = |(end, _)| log[..end].rsplit(' ').next()?.parse().ok();
            log.match_indices(unit).filter_map(number_before).max().unwrap_or(0)
        };
        Self {
            registers: most(" registers"),
            shared_bytes: most(" bytes smem"),
            spill_bytes: most(" bytes spill stores"),
            serialised_wgmma: log.contains("wgmma.mma_async instructions are serialized"),
        }
    }

    /// What a tuned kernel must not do in a release build, if this one does it.
    pub fn fault(&self) -> Option<String> {
        match *self {
            Self { serialised_wgmma: true, .. } => Some("its wgmma instructions are serialised".into()),
            Self { spill_bytes: 0, .. } => None,
            Self { spill_bytes, .. } => Some(format!("it spills {spill_bytes} bytes of registers")),
        }
    }
}
