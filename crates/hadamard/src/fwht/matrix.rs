//! The small Hadamard matrices, whose order is no power of two.

use std::sync::LazyLock;

use fusewire_core::{Error, Result, Rule, ensure};

/// The orders of the small matrices, as the default choice prefers them.
pub(super) const ORDERS: [usize; 4] = [40, 28, 20, 12];

/// A matrix of order 12, 20, 28 or 40 with entries ±1 and orthogonal rows.
///
/// Such matrices are not unique, and a checkpoint that was rotated with one needs exactly that one. The built-in
/// ones never change; `docs/operations.md` defines them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HadamardMatrix {
    order: usize,
    /// Bit `j` of entry `i` is set where `[i, j]` is -1.
    negative: [u64; 40],
}

/// 1 if `a` is a nonzero square modulo the prime `q`, 0 if it is 0, and -1 otherwise.
fn legendre(a: usize, q: usize) -> i8 {
    match a % q {
        0 => 0,
        a if (1..q).any(|root| root * root % q == a) => 1,
        _ => -1,
    }
}

/// Paley's conference matrix of order `q + 1`. It is symmetric where `q % 4` is 1, and skew where it is 3.
fn conference(q: usize, row: usize, col: usize) -> i8 {
    match (row, col) {
        (0, 0) => 0,
        (0, _) => 1,
        (_, 0) => legendre(q - 1, q),
        _ => legendre(q + col - row, q),
    }
}

fn built_in_entry(order: usize, row: usize, col: usize) -> i8 {
    let sylvester = |row: usize, col: usize| if row & col == 1 { -1 } else { 1 };
    match order {
        12 | 20 if row == col => 1,
        12 | 20 => conference(order - 1, row, col),
        28 if row / 2 == col / 2 => {
            if row % 2 + col % 2 == 0 {
                1
            } else {
                -1
            }
        }
        28 => conference(13, row / 2, col / 2) * sylvester(row % 2, col % 2),
        _ => sylvester(row / 20, col / 20) * built_in_entry(20, row % 20, col % 20),
    }
}

impl HadamardMatrix {
    /// What stands in for the small matrix where the size is a power of two.
    pub(crate) const ONE: Self = Self { order: 1, negative: [0; 40] };

    /// The built-in matrix of `order`.
    pub fn built_in(order: usize) -> Result<Self> {
        static BUILT: LazyLock<[HadamardMatrix; 4]> = LazyLock::new(|| {
            ORDERS.map(|order| HadamardMatrix::from_fn(order, |row, col| built_in_entry(order, row, col)))
        });
        let unknown =
            || Error::invalid("order", Rule::Value, format!("is {order}, but must be 12, 20, 28 or 40"));
        BUILT.iter().find(|matrix| matrix.order == order).copied().ok_or_else(unknown)
    }

    /// A caller's own matrix, row after row. The transform multiplies column vectors by it: output `i` is the sum of
    /// `entries[i * order + j] * input[j]`.
    pub fn new(entries: &[i8]) -> Result<Self> {
        let (len, order) = (entries.len(), entries.len().isqrt());
        ensure!(
            order * order == len && ORDERS.contains(&order),
            Shape,
            "entries",
            "are {len}, but must be the square of 12, 20, 28 or 40"
        );
        if let Some(at) = entries.iter().position(|entry| ![1, -1].contains(entry)) {
            return Err(Error::invalid(
                "entries",
                Rule::Value,
                format!("have {} at index {at}, but must all be 1 or -1", entries[at]),
            ));
        }
        let matrix = Self::from_fn(order, |row, col| entries[row * order + col]);
        for (a, b) in (0..order).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let differing = (matrix.negative[a] ^ matrix.negative[b]).count_ones() as usize;
            ensure!(
                2 * differing == order,
                Value,
                "entries",
                "are no Hadamard matrix: rows {b} and {a} are not orthogonal"
            );
        }
        Ok(matrix)
    }

    fn from_fn(order: usize, entry: impl Fn(usize, usize) -> i8) -> Self {
        let row_bits = |row: usize| {
            (0..order).filter(|&col| row < order && entry(row, col) < 0).map(|col| 1 << col).sum()
        };
        Self { order, negative: std::array::from_fn(row_bits) }
    }

    /// Its rows, and its columns.
    pub fn order(&self) -> usize {
        self.order
    }

    /// Its entries, row after row.
    pub fn entries(&self) -> Vec<i8> {
        (0..self.order * self.order).map(|index| self.entry(index / self.order, index % self.order)).collect()
    }

    pub(crate) fn entry(&self, row: usize, col: usize) -> i8 {
        if self.negative[row] >> col & 1 == 1 { -1 } else { 1 }
    }

    /// The value of the kernel's `MATRIX` constant.
    pub(super) fn constant(&self, transposed: bool) -> String {
        let matrix =
            if transposed { Self::from_fn(self.order, |row, col| self.entry(col, row)) } else { *self };
        matrix.negative[..self.order].iter().map(|bits| format!("ROW({bits:#x})")).collect()
    }
}
