//! The grid of a kernel whose blocks look up groups or listed tensors. The device twin is `lookup.cuh`.

use super::Device;
use crate::MAX_EXTENT;

/// The groups whose sizes a block may sum for each unit of work that it takes.
const GROUPS_PER_UNIT: u64 = 1024;
/// A grid is not thinned to fewer blocks than this for each multiprocessor.
const LEAST_BLOCKS: u64 = 16;

/// Units of work, such as tiles or chunks, that are spread over groups or listed tensors.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The groups or tensors.
    pub groups: u32,
    /// The units if no group needs padding.
    pub unpadded: u64,
    /// The units for the worst routing.
    pub most: u64,
}

impl Work {
    /// Work whose size the host knows.
    pub fn exactly(units: u64, groups: u32) -> Self {
        Self { groups, unpadded: units, most: units }
    }

    /// The blocks to launch. Each sums the sizes of all groups once, and so takes more units where there are more
    /// groups. Any number of blocks from 1 up gives the same result.
    pub fn blocks(&self, device: &Device) -> u64 {
        // Kernels number their units as a grid does its blocks, so the launch must refuse these.
        if self.most > MAX_EXTENT as u64 {
            return self.most;
        }
        self.thinned().max(LEAST_BLOCKS * device.multiprocessors as u64).min(self.most)
    }

    /// The same for a kernel of which `resident` blocks fit on a multiprocessor. Where the sums would outweigh the
    /// work, it gets one wave of them, which takes the sum's time only once.
    pub fn blocks_with_resident(&self, device: &Device, resident: u64) -> u64 {
        let wave = resident * device.multiprocessors as u64;
        let is_crowded = self.units_each() > LEAST_BLOCKS / resident && self.thinned() <= wave;
        if is_crowded && self.most <= MAX_EXTENT as u64 { wave.min(self.most) } else { self.blocks(device) }
    }

    fn units_each(&self) -> u64 {
        u64::from(self.groups).div_ceil(GROUPS_PER_UNIT).max(1)
    }

    fn thinned(&self) -> u64 {
        self.unpadded.div_ceil(self.units_each())
    }
}
