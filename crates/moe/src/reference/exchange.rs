//! Both sides of an exchange on the CPU.

use fusewire_core::reference::{ScaleRule, amax};
use fusewire_core::{DType, HostTensor, Result, Shape, Shaped};

use crate::ExpertId;
use crate::exchange::packet::{BLOCK, Packet};

/// The operations of an [`Exchange`](crate::Exchange), bit for bit.
#[derive(Clone, Copy, Debug)]
pub struct Exchange(pub crate::Exchange);

impl Exchange {
    /// [`Exchange::plan`](crate::Exchange::plan).
    pub fn plan<I: ExpertId>(&self, ids: &[I]) -> Result<Vec<i32>> {
        let crate::Exchange { ranks, top_k, capacity, .. } = self.0;
        let (mut plan, mut start) = (vec![-1; self.0.plan_len(self.0.tokens_of(ids.len())?)], 0);
        for rank in 0..ranks {
            let first_here = |(token, ids): (usize, &[I])| {
                ids.iter().position(|&id| self.local(id, rank).is_some()).map(|choice| token * top_k + choice)
            };
            let firsts = Vec::from_iter(ids.chunks(top_k).enumerate().filter_map(first_here));
            let room = capacity.unwrap_or(firsts.len());
            for (row, pair) in (start..start + room).zip(&firsts) {
                plan[ranks + pair] = row as i32;
            }
            (plan[rank], start) = (firsts.len() as i32, start + room);
        }
        Ok(plan)
    }

    /// [`Exchange::pack`](crate::Exchange::pack).
    pub fn pack<I: ExpertId>(
        &self,
        x: &HostTensor,
        ids: &[I],
        gates: &HostTensor,
        plan: &[i32],
        packets: &mut [u8],
    ) -> Result<()> {
        let count = self.0.check_pack(x.shape(), ids.len(), gates.shape(), plan.len(), packets.len())?;
        let (crate::Exchange { ranks, experts, top_k, capacity, fp8, .. }, parts) = (self.0, self.0.packet());
        let mut write = |row: usize, offset: usize, bytes: &[u8]| {
            packets[row * parts.len + offset..][..bytes.len()].copy_from_slice(bytes);
        };
        for token in 0..x.shape().rows {
            let values = x.rows(token..token + 1);
            let (values, scales) = if fp8 { cast(&values)? } else { (values, Vec::new()) };
            for (pair, row) in self.packets_of(plan, token, count) {
                let rank = ids[pair].into() as usize / (experts / ranks);
                let here =
                    |choice| Some((gates.get(token, choice), self.local(ids[token * top_k + choice], rank)?));
                write(row, 0, values.bytes());
                write(row, parts.scales, bytemuck::cast_slice(&scales));
                write(row, parts.label, &label((0..top_k).map(here)));
            }
        }
        let is_spare = |row: &usize| capacity.is_some_and(|each| row % each >= plan[row / each] as usize);
        (0..count).filter(is_spare).for_each(|row| write(row, parts.label, &label((0..top_k).map(|_| None))));
        Ok(())
    }

    /// [`Exchange::unpack`](crate::Exchange::unpack). It returns the tokens, the ids and the gates, which are F32.
    pub fn unpack(&self, packets: &[u8]) -> Result<(HostTensor, Vec<i32>, HostTensor)> {
        let (crate::Exchange { top_k, hidden, fp8, dtype, .. }, count) =
            (self.0, self.0.packets_in(packets.len())?);
        let Packet { scales, label, len } = self.0.packet();
        let part = |offset: usize, dtype: DType, cols: usize| {
            let rows = packets.chunks(len).flat_map(|packet| &packet[offset..][..dtype.bytes(cols)]);
            HostTensor::from_bytes(Shape::new(dtype, count, cols), rows.copied().collect())
        };
        let x = if fp8 {
            let (codes, scales) =
                (part(0, DType::E4M3, hidden)?, part(scales, DType::F32, hidden.div_ceil(BLOCK))?);
            HostTensor::from_fn(self.0.shape_of(count), |row, col| {
                codes.get(row, col) * scales.get(row, col / BLOCK)
            })
        } else {
            part(0, dtype, hidden)?
        };
        let ids = part(label + 4 * top_k, DType::F32, top_k)?;
        let ids = ids.bytes().chunks(4).map(bytemuck::pod_read_unaligned::<i32>).collect();
        Ok((x, ids, part(label, DType::F32, top_k)?))
    }

    /// [`Exchange::spread`](crate::Exchange::spread).
    pub fn spread(&self, dy: &HostTensor, plan: &[i32], out: &mut HostTensor) -> Result<()> {
        self.0.check_move(("dy", dy.shape()), ("out", out.shape()), plan.len())?;
        for token in 0..dy.shape().rows {
            for (_, row) in self.packets_of(plan, token, out.shape().rows) {
                out.row_bytes_mut(row..row + 1).copy_from_slice(dy.row_bytes(token..token + 1));
            }
        }
        Ok(())
    }

    /// [`Exchange::sum`](crate::Exchange::sum).
    pub fn sum(&self, y: &HostTensor, plan: &[i32]) -> Result<HostTensor> {
        let shape = Shape { rows: plan.len().saturating_sub(self.0.ranks) / self.0.top_k, ..y.shape() };
        self.0.check_move(("y", shape), ("y", y.shape()), plan.len())?;
        Ok(HostTensor::from_fn(shape, |token, col| {
            self.packets_of(plan, token, y.shape().rows).fold(0.0, |sum, (_, row)| sum + y.get(row, col))
        }))
    }

    /// An id among the experts of `rank`, if it is one of them.
    fn local<I: ExpertId>(&self, id: I, rank: usize) -> Option<i32> {
        let each = self.0.experts / self.0.ranks;
        usize::try_from(id.into()).ok().filter(|id| id / each == rank).map(|id| (id % each) as i32)
    }

    /// The pairs of `token` that stand for one of `count` packets, each with its packet.
    fn packets_of(&self, plan: &[i32], token: usize, count: usize) -> impl Iterator<Item = (usize, usize)> {
        let (rows, top_k) = (&plan[self.0.ranks..], self.0.top_k);
        (token * top_k..(token + 1) * top_k)
            .map(|pair| (pair, rows[pair] as usize))
            .filter(move |&(_, row)| row < count)
    }
}

/// The codes of one token, and what they are multiplied by.
fn cast(token: &HostTensor) -> Result<(HostTensor, Vec<f32>)> {
    let (values, rule) =
        (Vec::from_iter(token.values()), ScaleRule::new(0.0, true)?.propagate_infinity(true));
    let scale = |block: &[f32]| rule.scale(amax(block.iter().copied()), DType::E4M3, DType::BF16.largest());
    let (scales, shape) =
        (Vec::from_iter(values.chunks(BLOCK).map(scale)), Shape { dtype: DType::E4M3, ..token.shape() });
    let codes = HostTensor::from_fn(shape, |_, col| values[col] * scales[col / BLOCK]);
    Ok((codes, scales.into_iter().map(f32::recip).collect()))
}

/// The gate and the id of each choice that is on the packet's rank.
fn label(choices: impl Iterator<Item = Option<(f32, i32)>>) -> Vec<u8> {
    let (gates, ids): (Vec<f32>, Vec<i32>) = choices.map(|choice| choice.unwrap_or((0.0, -1))).unzip();
    [bytemuck::cast_slice::<f32, u8>(&gates), bytemuck::cast_slice(&ids)].concat()
}
