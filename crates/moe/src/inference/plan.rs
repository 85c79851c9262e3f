//! Which way a batch goes: a pure function of the experts, the batch's size and the device.

use std::fmt;

use fusewire_core::Device;
use fusewire_core::jit::Arch;

use super::Inference;
use super::kernels::{MOST_EXPERTS, MOST_PAIRS, MOST_TILE_ROWS};

/// What a batch will launch, from [`Inference::plan`]. It prints as the path, and what kept it from decode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InferencePlan {
    pub(super) path: Path,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Path {
    Nothing,
    Decode(Load),
    General(Obstacle),
}

/// What the decode kernel is chosen for. Any is right for every routing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Load {
    pub tile_rows: usize,
    /// How many are likely to be chosen.
    pub experts: usize,
}

impl Load {
    fn new(tokens: usize, top_k: usize, count: usize) -> Self {
        // An expert with more rows than a tile has its weights read again, and real routings are skewed. So a tile holds
        // three times the mean, or every token.
        let tile_rows = (3 * tokens * top_k).div_ceil(count).min(tokens).next_multiple_of(16);
        let unchosen = (1.0 - top_k.min(count) as f64 / count as f64).powf(tokens as f64);
        Self { tile_rows, experts: (count as f64 * (1.0 - unchosen)).round() as usize }
    }
}

/// What keeps a batch from the decode kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    Arch(Arch),
    Size,
    ManyExperts,
    Widths,
    Form(&'static str),
    Unaligned(&'static str),
}

impl InferencePlan {
    /// `of_weights` is what binding them has shown.
    pub(super) fn new(
        inference: &Inference<'_>,
        tokens: usize,
        device: &Device,
        of_weights: Option<Obstacle>,
    ) -> Self {
        let Inference { config, top_k, .. } = inference;
        let has_whole_chunks = |width: usize| width > 0 && width.is_multiple_of(8);
        let load = Load::new(size_class(tokens), *top_k, config.count);
        let obstacles = [
            (device.arch != Arch::HOPPER, Obstacle::Arch(device.arch)),
            (config.count > MOST_EXPERTS, Obstacle::ManyExperts),
            (!has_whole_chunks(config.hidden) || !has_whole_chunks(config.inner), Obstacle::Widths),
            (tokens * top_k > MOST_PAIRS || load.tile_rows > MOST_TILE_ROWS, Obstacle::Size),
        ];
        let obstacle = obstacles.into_iter().find_map(|(applies, why)| applies.then_some(why)).or(of_weights);
        let path = obstacle.map_or(Path::Decode(load), Path::General);
        Self { path: if tokens == 0 { Path::Nothing } else { path } }
    }

    /// Whether the batch takes the three launches of decode.
    pub fn is_decode(&self) -> bool {
        matches!(self.path, Path::Decode(_))
    }
}

/// `tokens`, rounded down to three significant bits. Kernels are chosen by this, so a few batches stand for all.
pub(super) fn size_class(tokens: usize) -> usize {
    let dropped = tokens.checked_ilog2().unwrap_or(0).saturating_sub(2);
    tokens >> dropped << dropped
}

/// Batches that together need every kernel which any up to `capacity` does.
pub(super) fn typical_batches(capacity: usize, top_k: usize) -> impl Iterator<Item = usize> {
    let classes =
        std::iter::successors(Some(size_class(capacity)), |&class| class.checked_sub(1).map(size_class));
    let first_past_decode = MOST_PAIRS / top_k + 1;
    classes.chain([first_past_decode.min(capacity)])
}

impl fmt::Display for InferencePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.path {
            Path::Nothing => write!(f, "no launch"),
            Path::Decode(load) => write!(f, "decode in tiles of {} rows: up, down, combine", load.tile_rows),
            Path::General(obstacle) => write!(f, "sort, grouped GEMMs and combine, because {obstacle}"),
        }
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Arch(arch) => write!(f, "decode needs sm_90a, and this is {arch}"),
            Self::Size => write!(f, "the batch is large"),
            Self::ManyExperts => write!(f, "decode takes at most {MOST_EXPERTS} experts"),
            Self::Widths => write!(f, "decode needs hidden and inner to be multiples of 8"),
            Self::Form(name) => write!(f, "decode does not take the form of {name}"),
            Self::Unaligned(name) => write!(f, "the rows of {name} do not start at multiples of 16 bytes"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_typical_batches_have_every_class_on_both_sides_of_decodes_limit() {
        let kind = |tokens: usize, top_k: usize| (size_class(tokens), tokens * top_k > MOST_PAIRS);
        for (capacity, top_k) in [(0, 8), (1, 8), (7, 1), (170, 6), (171, 6), (8192, 8), (5000, 3), (9, 2000)]
        {
            let typical: Vec<usize> = typical_batches(capacity, top_k).collect();
            assert!(typical.len() < 64 && typical.iter().all(|&tokens| tokens <= capacity), "{typical:?}");
            for tokens in 0..=capacity {
                assert!(typical.iter().any(|&other| kind(other, top_k) == kind(tokens, top_k)), "{tokens}");
            }
        }
    }
}
