//! How the Hopper kernel spreads a product over the GPU where it has very few tiles, or very many small groups.

use fusewire_core::Device;
use fusewire_core::kernel::TensorMap;

use crate::config::{BLOCK_N, Config, Pass, Problem};

/// The most SMs in a GPC. A cluster stays within one.
const GPC_SMS: usize = 18;
/// The largest cluster that every Hopper GPU can launch.
const MOST_SLICES: usize = 8;
/// Adding up the slices takes about as long as this many k-blocks.
const REDUCTION_K_BLOCKS: usize = 12;

/// The tiles of a product that is split along K, where `whole` would be its config otherwise.
pub(crate) fn split_config(whole: Config) -> Config {
    let (tile_rows, stages) = if whole.tile_rows == 64 { (64, 7) } else { (128, 4) };
    Config { tile_rows, cluster: 1, stages, ..whole }
}

/// `SliceInbox` in `hopper/split_k.cuh`.
pub(crate) fn inbox_bytes(config: Config) -> usize {
    (config.tile_rows + MOST_SLICES) * BLOCK_N * size_of::<f32>()
}

/// The slices to cut K into: as many as let all tiles run at once, unless adding them up would cost more than it saves.
pub(crate) fn slices(problem: &Problem, device: &Device) -> usize {
    let (rows, cols, k) = problem.typical_product();
    let groups = if problem.pass == Pass::Wgrad { problem.groups } else { problem.groups.min(problem.rows) };
    let tiles = rows.div_ceil(128).saturating_mul(cols.div_ceil(BLOCK_N)).saturating_mul(groups);
    let k_blocks = k.div_ceil(TensorMap::BOX_BYTES / problem.dtype.bytes(1));
    let pays = |slices: usize| k_blocks.div_ceil(slices) + REDUCTION_K_BLOCKS < k_blocks;
    let most =
        (2..=MOST_SLICES).rev().find(|&slices| (1..=resident_clusters(slices, device)).contains(&tiles));
    most.filter(|&slices| pays(slices)).unwrap_or(1)
}

/// The clusters of `size` blocks that are sure to run at once. A GPC has an even number of SMs, and may
/// have some left over.
pub(crate) fn resident_clusters(size: usize, device: &Device) -> usize {
    let left_over = if size.is_multiple_of(2) { size - 2 } else { size - 1 };
    device.multiprocessors.saturating_sub(device.multiprocessors.div_ceil(GPC_SMS) * left_over) / size
}

/// The SMs to launch on, where other kernels hold all but `budget`. Each SM that they hold may leave its GPC an odd one,
/// which no cluster can use.
pub(crate) fn usable_sms(budget: usize, device: &Device) -> usize {
    let held = device.multiprocessors.saturating_sub(budget);
    let odd = held.min(device.multiprocessors.div_ceil(GPC_SMS));
    (device.multiprocessors - held).saturating_sub(odd).max(2)
}

/// Whether the clusters should take tiles in turn. Weighing them takes half a microsecond for each group, in which an H100
/// moves 1.5 MB or does 350 MFLOP, and only a few dozen groups are weighed before the first tiles are over.
pub(crate) fn takes_turns(problem: &Problem) -> bool {
    let (rows, cols, k) = problem.typical_product();
    let [rows, cols, k, element] = [rows, cols, k, problem.dtype.bytes(1)].map(|count| count as f64);
    let bytes = element * (rows + cols) * k + 2.0 * rows * cols;
    let flops_as_16_bit = element * rows * cols * k;
    problem.groups > 64 && bytes < 2e6 && flops_as_16_bit < 5e8
}

#[cfg(test)]
mod tests {
    use fusewire_core::DType;

    use super::*;

    #[test]
    fn a_budget_allows_for_an_odd_sm_in_each_gpc() {
        assert_eq!(
            [usize::MAX, 132, 130, 116, 2].map(|sms| usable_sms(sms, &Device::H100)),
            [132, 132, 128, 108, 2]
        );
    }

    #[test]
    fn k_is_split_only_where_tiles_are_few_and_deep() {
        let of = |pass, groups, rows, n, k| {
            slices(&Problem::new(pass, DType::BF16, groups, rows, n, k), &Device::H100)
        };
        assert_eq!(of(Pass::Forward, 1, 16, 2048, 7168), 6);
        assert_eq!(of(Pass::Wgrad, 1, 65536, 128, 128), 8);
        assert_eq!(of(Pass::Wgrad, 1, 65536, 1024, 1024), 2);
        assert_eq!(of(Pass::Wgrad, 1, 65536, 2048, 2048), 1);
        assert_eq!(of(Pass::Forward, 1, 16, 2048, 256), 1);
        // Two tokens reach only two of the groups.
        assert_eq!(of(Pass::Forward, 256, 2, 1024, 7168), 6);
    }

    #[test]
    fn only_many_small_groups_take_turns() {
        let of = |groups, rows, n| takes_turns(&Problem::new(Pass::Wgrad, DType::BF16, groups, rows, n, n));
        assert!(of(8192, 65536, 256) && !of(128, 65536, 2048) && !of(8, 64, 256));
    }
}
