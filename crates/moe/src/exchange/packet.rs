//! Where the parts of a packet lie, and the checks that the kernels and their reference share.

use fusewire_core::kernel::Matrix;
use fusewire_core::{DType, MAX_EXTENT, Result, Shape, ensure};

use super::Exchange;
use crate::{checks, routing};

/// The columns that share a scale.
pub(crate) const BLOCK: usize = 128;

/// Offsets in bytes. A packet is a token's values or codes, any scales, and its label: F32 gates, then `i32` ids.
#[derive(Clone, Copy)]
pub(crate) struct Packet {
    pub scales: usize,
    pub label: usize,
    /// Whole cache lines, which is how the first product gathers tokens.
    pub len: usize,
}

impl Exchange {
    pub(crate) fn packet(&self) -> Packet {
        let (dtype, blocks) =
            if self.fp8 { (DType::E4M3, self.hidden.div_ceil(BLOCK)) } else { (self.dtype, 0) };
        let scales = dtype.bytes(self.hidden).next_multiple_of(32);
        let label = scales + 4 * blocks;
        Packet { scales, label, len: (label + 8 * self.top_k).next_multiple_of(128) }
    }

    /// The values or codes, the scales and the labels of `count` packets at `address`.
    pub(super) fn parts(&self, address: u64, count: usize) -> [Matrix; 3] {
        let Packet { scales, label, len } = self.packet();
        [(0, self.hidden), (scales, (label - scales) / 4), (label, 2 * self.top_k)].map(|(offset, cols)| {
            Matrix {
                address: address + offset as u64,
                pitch: len as u64,
                rows: count as u32,
                cols: cols as u32,
            }
        })
    }

    /// The tokens that `ids` of this length stand for.
    pub(crate) fn tokens_of(&self, ids: usize) -> Result<usize> {
        let tokens = ids / self.top_k;
        routing::check(tokens, self.top_k, self.experts)?;
        checks::choices("ids", ids, tokens, self.top_k).map(|()| tokens)
    }

    pub(crate) fn check_plan(&self, len: usize, tokens: usize) -> Result<()> {
        routing::check(tokens, self.top_k, self.experts)?;
        let wanted = self.plan_len(tokens);
        ensure!(len == wanted, Shape, "plan", "has {len} elements, but that of {tokens} tokens has {wanted}");
        Ok(())
    }

    /// The packets that `len` bytes hold.
    pub(crate) fn packets_in(&self, len: usize) -> Result<usize> {
        let each = self.packet_len();
        ensure!(len.is_multiple_of(each), Shape, "packets", "has {len} bytes, but a packet has {each}");
        self.check_rows("packets", len / each).map(|()| len / each)
    }

    /// For a buffer with a row for each packet.
    pub(crate) fn check_rows(&self, argument: &'static str, rows: usize) -> Result<()> {
        let Self { ranks, capacity, .. } = *self;
        ensure!(rows <= MAX_EXTENT, Limit, argument, "has {rows} rows, but the limit is {MAX_EXTENT}");
        if let Some(capacity) = capacity {
            ensure!(
                rows == ranks * capacity,
                Shape,
                argument,
                "has {rows} rows, but {ranks} ranks have {capacity} each"
            );
        }
        Ok(())
    }

    /// Returns the packets.
    pub(crate) fn check_pack(
        &self,
        x: Shape,
        ids: usize,
        gates: Shape,
        plan: usize,
        packets: usize,
    ) -> Result<usize> {
        let tokens = self.tokens_of(ids)?;
        checks::shape(
            "x",
            x,
            self.shape_of(tokens),
            "the tokens that ids has, by the exchange's hidden size",
        )?;
        checks::gates("gates", gates, tokens, self.top_k)?;
        self.check_plan(plan, tokens)?;
        self.packets_in(packets)
    }

    /// For a spread or a sum. Each shape comes with its name.
    pub(crate) fn check_move(
        &self,
        tokens: (&'static str, Shape),
        rows: (&'static str, Shape),
        plan: usize,
    ) -> Result<()> {
        tokens.1.must_hold(tokens.0, DType::WIDE)?;
        checks::shape(
            rows.0,
            rows.1,
            Shape { rows: rows.1.rows, ..tokens.1 },
            format_args!("like {}, with a row for each packet", tokens.0),
        )?;
        self.check_rows(rows.0, rows.1.rows)?;
        self.check_plan(plan, tokens.1.rows)
    }

    pub(crate) fn shape_of(&self, tokens: usize) -> Shape {
        Shape::new(self.dtype, tokens, self.hidden)
    }
}
