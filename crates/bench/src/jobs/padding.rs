//! Padding and unpadding.

use anyhow::{Result, ensure};
use fusewire_padding::*;
use fusewire_testkit::{compare, device_normal, poison};

use super::{Input, Job, Stream, detached, detached_mut, judged, normal, rows_of, sample};
use crate::workloads::Workload;

pub(super) fn build(stream: &Stream, workload: &Workload, as_list: bool) -> Result<Box<dyn Job>> {
    let pads = workload.op == "pad";
    if let Some(sides) = &workload.squares {
        let extra = workload.number("extra_rows")?;
        return Listed::build(stream, pads, sides.iter().map(|&side| (side, side + extra, side)));
    }
    let (sizes, cols, multiple) = (workload.sizes()?, workload.number("cols")?, workload.align()?);
    if as_list {
        return Listed::build(
            stream,
            pads,
            sizes.iter().map(|&size| (size, size.next_multiple_of(multiple), cols)),
        );
    }
    let rows = sizes.iter().sum();
    let x = normal(stream, if pads { rows } else { padded_capacity(rows, sizes.len(), multiple)? }, cols)?;
    Ok(Box::new(Packed::new(stream, pads, x, sizes, multiple)?))
}

/// Checks the last rows of one tensor or group, and any padding after them.
fn check_end(
    stream: &Stream,
    pads: bool,
    x: (&DeviceTensor, usize),
    out: (&DeviceTensor, usize),
    rows: usize,
    padded: usize,
) -> Result<()> {
    let (first, ends) = (rows.saturating_sub(256), if pads { [rows, padded] } else { [padded, rows] });
    let (x, got) = (
        rows_of(stream, x.0, x.1 + first..x.1 + ends[0])?,
        rows_of(stream, out.0, out.1 + first..out.1 + ends[1])?,
    );
    let mut wanted = poison(got.shape());
    if pads { reference::pad(&x, &mut wanted) } else { reference::unpad(&x, &mut wanted) }?;
    judged(compare::identical(&got, &wanted), out.1 + first)
}

/// One buffer of groups.
pub struct Packed {
    pads: bool,
    x: Input,
    out: DeviceTensor,
    sizes: Vec<usize>,
    multiple: usize,
    groups: Groups,
    padded: Groups,
}

impl Packed {
    /// Pads `x`, or unpads it.
    pub fn new(stream: &Stream, pads: bool, x: Input, sizes: &[usize], multiple: usize) -> Result<Self> {
        let rows = sizes.iter().sum();
        let out = device_normal(
            stream,
            if pads { padded_capacity(rows, sizes.len(), multiple)? } else { rows },
            x.shape().cols,
        )?;
        let (groups, padded) = (Groups::from_sizes(stream, sizes)?, Groups::from_sizes(stream, sizes)?);
        Ok(Self { pads, x, out, sizes: sizes.to_vec(), multiple, groups, padded })
    }
}

impl Job for Packed {
    fn launch(&mut self, stream: &Stream) -> fusewire_padding::Result<()> {
        match self.pads {
            true => pad_groups(
                stream,
                self.x.view(),
                &self.groups,
                self.multiple,
                self.out.view_mut(),
                &mut self.padded,
            ),
            false => unpad_groups(stream, self.x.view(), &self.groups, self.multiple, self.out.view_mut()),
        }
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        let offsets = stream.clone_dtoh(self.padded.offsets())?;
        let (mut start, mut padded_start) = (0, 0);
        for (group, &rows) in self.sizes.iter().enumerate() {
            let padded = rows.next_multiple_of(self.multiple);
            let (from, to) = if self.pads { (start, padded_start) } else { (padded_start, start) };
            check_end(stream, self.pads, (&self.x, from), (&self.out, to), rows, padded)?;
            (start, padded_start) = (start + rows, padded_start + padded);
            ensure!(
                !self.pads || offsets[group + 1] as usize == padded_start,
                "padded offset {} is wrong",
                group + 1
            );
        }
        Ok(())
    }
}

struct Listed {
    pads: bool,
    x: List<Tensor<'static>>,
    out: List<TensorMut<'static>>,
    /// Each input and its output.
    tensors: Vec<(DeviceTensor, DeviceTensor)>,
}

impl Listed {
    /// Each tensor is given as its rows, padded rows and columns.
    fn build(
        stream: &Stream,
        pads: bool,
        shapes: impl Iterator<Item = (usize, usize, usize)>,
    ) -> Result<Box<dyn Job>> {
        let pair = |(rows, padded, cols)| {
            let (short, tall) = (device_normal(stream, rows, cols)?, device_normal(stream, padded, cols)?);
            Ok(if pads { (short, tall) } else { (tall, short) })
        };
        let tensors: Vec<(DeviceTensor, DeviceTensor)> = shapes.map(pair).collect::<Result<_>>()?;
        // SAFETY: the job owns the tensors for as long as the lists, and stays on this stream.
        let views =
            tensors.iter().map(|(x, out)| unsafe { Ok((detached(stream, x)?, detached_mut(stream, out)?)) });
        let (x, out): (Vec<Tensor<'_>>, Vec<TensorMut<'_>>) = views.collect::<Result<_>>()?;
        Ok(Box::new(Self { pads, x: List::new(stream, x)?, out: List::new(stream, out)?, tensors }))
    }
}

impl Job for Listed {
    fn launch(&mut self, stream: &Stream) -> fusewire_padding::Result<()> {
        if self.pads {
            pad_list(stream, &self.x, &mut self.out)
        } else {
            unpad_list(stream, &self.x, &mut self.out)
        }
    }

    fn check(&self, stream: &Stream) -> Result<()> {
        sample(self.tensors.len(), 64).into_iter().try_for_each(|index| {
            let (x, out) = &self.tensors[index];
            let (from, to) = (x.shape().rows, out.shape().rows);
            check_end(stream, self.pads, (x, 0), (out, 0), from.min(to), from.max(to))
        })
    }
}
