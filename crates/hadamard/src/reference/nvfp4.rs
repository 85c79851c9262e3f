//! The NVFP4 cast and its amaxes.

use fusewire_core::kernel::group_ranges;
use fusewire_core::reference as rules;
use fusewire_core::{DType, Direction, HostTensor, Quantized, Result, Shaped, ensure};

use super::rht;
use crate::nvfp4::check;

/// [`Amax`](crate::Amax) on the CPU: for each group of `sizes` rows, the amax before and after the transform.
pub fn amax(x: &HostTensor, sizes: &[usize], signs: u16) -> Result<Vec<[f32; 2]>> {
    let of_group = |rows| {
        let group = x.rows(rows);
        Ok([rules::amax(group.values()), rules::amax(rht(&group, Direction::Columnwise, signs)?.values())])
    };
    group_ranges(sizes, x.shape().rows)?.into_iter().map(of_group).collect()
}

/// [`Nvfp4Cast`](crate::Nvfp4Cast) on the CPU, with the options of the same names.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Nvfp4Cast<'a> {
    x: &'a HostTensor,
    sizes: Option<&'a [usize]>,
    signs: Option<u16>,
    square: bool,
    state: Option<[u64; 2]>,
    amax: [Option<&'a [f32]>; 2],
}

impl<'a> Nvfp4Cast<'a> {
    /// A cast of `x`.
    pub fn new(x: &'a HostTensor) -> Self {
        Self { x, sizes: None, signs: None, square: false, state: None, amax: [None; 2] }
    }

    /// The rows of each group of a routed output.
    pub fn groups(self, sizes: &'a [usize]) -> Self {
        Self { sizes: Some(sizes), ..self }
    }

    /// See [`Nvfp4Cast::rht`](crate::Nvfp4Cast::rht).
    pub fn rht(self, signs: u16) -> Self {
        Self { signs: Some(signs), ..self }
    }

    /// See [`Nvfp4Cast::square_blocks`](crate::Nvfp4Cast::square_blocks).
    pub fn square_blocks(self) -> Self {
        Self { square: true, ..self }
    }

    /// See [`Nvfp4Cast::stochastic`](crate::Nvfp4Cast::stochastic).
    pub fn stochastic(self, state: [u64; 2]) -> Self {
        Self { state: Some(state), ..self }
    }

    /// See [`Nvfp4Cast::given_amax`](crate::Nvfp4Cast::given_amax).
    pub fn given_amax(mut self, direction: Direction, amax: &'a [f32]) -> Self {
        self.amax[direction as usize] = Some(amax);
        self
    }

    /// Writes what the cast writes, and leaves the rest of `out` as it is.
    pub fn run(self, out: &mut Quantized<HostTensor>) -> Result<()> {
        let layout = out.layout();
        check(self.x.shape(), &layout, self.signs.is_some(), self.square)?;
        let groups = layout.group_rows(self.sizes)?;
        for &direction in Direction::BOTH {
            let Some(part) = out.part_mut(direction) else { continue };
            let (Some(scales), Some(kept_amax)) = (&mut part.scale_inv, &mut part.amax) else { continue };
            let sources = groups.iter().map(|rows| {
                Source::new(
                    self.x.rows(rows.clone()),
                    self.signs.filter(|_| direction == Direction::Columnwise),
                )
            });
            let sources: Vec<Source> = sources.collect::<Result<_>>()?;
            let measured: Vec<f32> =
                sources.iter().map(|source| rules::amax(source.values.values())).collect();
            let amax = self.amax[direction as usize].unwrap_or(&measured);
            ensure!(
                amax.len() >= groups.len(),
                Shape,
                "amax",
                "has {} elements, but needs {}",
                amax.len(),
                groups.len()
            );
            *kept_amax = HostTensor::from_fn(kept_amax.shape(), |_, group| amax[group]);

            for block in layout.blocks(direction, self.sizes)? {
                let (source, start) = (&sources[block.group], groups[block.group].start);
                let largest = if self.square {
                    let (top, left) = ((block.rows.start - start) / 16 * 16, block.cols.start / 16 * 16);
                    rules::amax_or_nan((0..256).map(|index| source.get(top + index / 16, left + index % 16)))
                } else {
                    rules::amax_or_nan(block.elements().map(|(row, col)| source.get(row - start, col)))
                };
                let (code, multiplier) = block_scale(largest, amax[block.group]);
                scales.set_code(block.scale.0, block.scale.1, code);
                for (row, col) in block.elements() {
                    let (scaled, (line, place)) =
                        (source.get(row - start, col) * multiplier, block.place(row, col));
                    let random = self.state.map(|state| random_byte(state, direction, line, place));
                    // The first of a pair clears the byte, so that a row of odd length ends in a zero.
                    if place % 2 == 0 {
                        part.data.row_bytes_mut(line..line + 1)[place / 2] = 0;
                    }
                    part.data.set(
                        line,
                        place,
                        random.map_or(scaled, |byte| round_stochastically(scaled, byte)),
                    );
                }
            }
            layout
                .scale_padding(direction)
                .filter(|_| !groups.is_empty())
                .for_each(|(row, col)| scales.set_code(row, col, 0));
        }
        Ok(())
    }
}

/// What is cast of one group in one direction.
struct Source {
    values: HostTensor,
    transformed: bool,
}

impl Source {
    fn new(x: HostTensor, signs: Option<u16>) -> Result<Self> {
        let values = if let Some(signs) = signs { rht(&x, Direction::Columnwise, signs)? } else { x };
        Ok(Self { values, transformed: signs.is_some() })
    }

    /// Missing elements are zeros.
    fn get(&self, row: usize, col: usize) -> f32 {
        let (row, col) = if self.transformed { (col, row) } else { (row, col) };
        if row < self.values.shape().rows && col < self.values.shape().cols {
            self.values.get(row, col)
        } else {
            0.0
        }
    }
}

/// The E4M3 code of a block's scale, and what the block's elements are multiplied by.
fn block_scale(largest: f32, amax: f32) -> (u32, f32) {
    let global = (2688.0 / amax).min(f32::MAX);
    let global = if amax == 0.0 || global == 0.0 { 1.0 } else { global };
    let code = DType::E4M3.encode(largest * (global * (1.0 / 6.0)));
    (code, (1.0 / (DType::E4M3.decode(code) * (1.0 / global))).min(f32::MAX))
}

fn round_stochastically(value: f32, byte: u8) -> f32 {
    let step = |magnitude: f32| {
        if magnitude < 2.0 {
            0.5
        } else if magnitude < 4.0 {
            1.0
        } else {
            2.0
        }
    };
    let raised = (f32::from(byte) / 256.0).mul_add(step(value.abs()), value.abs());
    if value.is_nan() {
        value
    } else {
        ((raised / step(raised)).floor() * step(raised)).min(6.0).copysign(value)
    }
}

/// One call of the generator serves a block. `line` and `place` are the row and column of the stored code.
fn random_byte([seed, offset]: [u64; 2], direction: Direction, line: usize, place: usize) -> u8 {
    let counter =
        [offset as u32, (offset >> 32) as u32, (place / 16 * 2 + direction as usize) as u32, line as u32];
    philox([seed as u32, (seed >> 32) as u32], counter)[place % 16 / 4].to_le_bytes()[place % 4]
}

/// Philox4x32-10.
fn philox(mut key: [u32; 2], mut words: [u32; 4]) -> [u32; 4] {
    for _ in 0..10 {
        let (first, second) = (u64::from(words[0]) * 0xD251_1F53, u64::from(words[2]) * 0xCD9E_8D57);
        words = [
            (second >> 32) as u32 ^ words[1] ^ key[0],
            second as u32,
            (first >> 32) as u32 ^ words[3] ^ key[1],
            first as u32,
        ];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The known answers are those of the Random123 library.
    #[test]
    fn the_generator_is_philox() {
        assert_eq!(philox([0; 2], [0; 4]), [0x6627_E8D5, 0xE169_C58D, 0xBC57_AC4C, 0x9B00_DBD8]);
        assert_eq!(
            philox([u32::MAX; 2], [u32::MAX; 4]),
            [0x408F_276D, 0x41C8_3B0E, 0xA20B_C7C6, 0x6D54_51FD]
        );
    }
}
