//! How a copy of whole rows is cut into chunks. The device twin is `chunk.cuh`.

use super::{Block, Matrix};
use crate::constants;

/// What a thread moves in one instruction, except at the ends of a row that is not aligned.
const PIECE_BYTES: u32 = 16;
/// A row of fewer words than this has one in each piece.
const NARROW_WORDS: u32 = 24;

/// The size of the words that every row consists of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chunking {
    word_shift: u32,
}

impl Chunking {
    /// Words of 1, 2, 4, 8 and 16 bytes.
    pub const ALL: &[Self] = &[Self::of(0), Self::of(1), Self::of(2), Self::of(3), Self::of(4)];
    /// The block that takes one chunk.
    pub const BLOCK: Block = Block::of(256);

    const fn of(word_shift: u32) -> Self {
        Self { word_shift }
    }

    /// The widest words that divide the address, pitch and row of every matrix. Each comes with the bytes of
    /// its rows.
    pub fn widest<'a>(matrices: impl IntoIterator<Item = (&'a Matrix, usize)>) -> Self {
        let used = matrices.into_iter().filter(|(matrix, _)| matrix.rows > 0);
        let bits = used
            .fold(16, |bits, (matrix, row_bytes)| bits | matrix.address | matrix.pitch | row_bytes as u64);
        Self::of(bits.trailing_zeros())
    }

    /// The words in a row of `row_bytes`.
    pub fn row_words(self, row_bytes: usize) -> u32 {
        (row_bytes >> self.word_shift) as u32
    }

    /// The chunks in `rows` rows of `row_bytes`.
    pub fn chunks(self, rows: u32, row_bytes: usize) -> u64 {
        let (words, piece_words) = (self.row_words(row_bytes), PIECE_BYTES >> self.word_shift);
        // A row that is not aligned may start in the last word of its first piece.
        let in_row =
            if words < NARROW_WORDS { words } else { (words + piece_words - 1).div_ceil(piece_words) };
        let pieces = u64::from(rows) * u64::from(in_row);
        pieces.div_ceil(u64::from(Self::BLOCK.threads * self.words_per_thread()))
    }

    /// The chunks in one run of `bytes` that starts anywhere.
    pub fn flat_chunks(self, bytes: u64) -> u64 {
        let chunk_bytes = u64::from(Self::BLOCK.threads * self.words_per_thread() * PIECE_BYTES);
        if bytes == 0 { 0 } else { (bytes + u64::from(PIECE_BYTES)).div_ceil(chunk_bytes) }
    }

    /// Whether a word is a whole piece.
    pub fn is_aligned(self) -> bool {
        1 << self.word_shift == PIECE_BYTES
    }

    /// `WORD_BYTES` and `WORDS`.
    pub fn constants(self) -> Vec<(&'static str, String)> {
        constants!(WORD_BYTES = 1 << self.word_shift, WORDS = self.words_per_thread())
    }

    /// Pieces that may be single words come in greater numbers, to keep enough bytes in flight.
    fn words_per_thread(self) -> u32 {
        if self.is_aligned() { 4 } else { 8 }
    }
}
