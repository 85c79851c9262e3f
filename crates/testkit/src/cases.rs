//! Kinds of input that have broken other kernel libraries. Every family is run on all of them.

/// The rows of a buffer, and the sizes of its groups. The rest of the rows are spare.
pub fn routings() -> Vec<(usize, Vec<usize>)> {
    let many = |groups: usize| (0..groups).map(|g| g * g % 7 * (g % 3)).collect::<Vec<_>>();
    let full = [
        vec![],
        vec![0, 0],
        vec![0, 16],
        vec![16, 0],
        vec![16, 0, 16],
        vec![16, 0, 0, 16],
        vec![128, 130, 65],
        vec![1, 63, 64, 65, 127, 129, 300],
        many(32),
        many(65),
        many(129),
        many(1025),
    ];
    let spare = [(256, vec![64, 64]), (40, vec![0, 0, 0]), (8, vec![])];
    full.into_iter().map(|sizes| (sizes.iter().sum(), sizes)).chain(spare).collect()
}

/// The rows of a buffer with so many groups that a block takes several tiles, and checkpoints are 64 groups apart.
/// It has spare rows, a long run of empty groups, and a few tall ones among the low.
pub fn crowded_routing() -> (usize, Vec<usize>) {
    let size = |g: usize| match g {
        2000..5000 => 0,
        17 | 18 | 8999 => 300,
        6000 => 8500,
        _ => g * g % 7 * (g % 3),
    };
    let sizes: Vec<usize> = (0..9001).map(size).collect();
    (sizes.iter().sum::<usize>() + 130, sizes)
}

/// The rows of the buffer that [`bad_offsets`] split.
pub const BAD_OFFSET_ROWS: usize = 200;

/// Offsets that fall, are negative or pass the end, and the sizes that they are mended to.
pub fn bad_offsets() -> Vec<(Vec<i32>, Vec<usize>)> {
    // The fault lies in the second 32 groups, after all the work.
    let late = ([vec![0], vec![200; 40], vec![7]].concat(), [vec![200], vec![0; 40]].concat());
    // There are enough groups for checkpoints, and an early offset covers those of all later windows.
    let early =
        ([0, 190].into_iter().chain(1..=200).collect(), [vec![190], vec![0; 190], vec![1; 10]].concat());
    vec![
        (vec![0, 150, 20, 180], vec![150, 0, 30]),
        (vec![-5, -9, 100], vec![0, 100]),
        (vec![0, 100, 201], vec![100, 100]),
        (vec![i32::MIN, i32::MAX, i32::MIN, i32::MAX], vec![200, 0, 0]),
        late,
        early,
    ]
}

/// Empty, tiny, prime and unaligned shapes.
pub const SHAPES: &[(usize, usize)] = &[
    (0, 16),
    (16, 0),
    (1, 1),
    (8, 8),
    (43, 43),
    (65, 96),
    (303, 300),
    (130, 1025),
    (896, 712),
    (1223, 1583),
    (1, 3221),
    (2333, 1),
];

/// A BF16 matrix of more than 2^32 bytes.
pub const HUGE: (usize, usize) = (524_289, 4096);
