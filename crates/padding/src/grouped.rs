//! One packed buffer whose groups live on the device.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Work};
use fusewire_core::{Groups, Result, Shape, Shaped, Tensor, TensorMut, ensure, padded_capacity};

use crate::config::{Config, Cut, Mode, Params, RESIDENT};

/// Pads each group of `x` to a multiple of `multiple` rows, packs the results from row 0 of `out`, and writes
/// their offsets to `padded`.
///
/// The host never sees the sizes, so `out` needs the rows of the worst routing: [`padded_capacity`]. Rows after
/// the last padded group are left as they are. An empty group stays empty.
pub fn pad_groups(
    stream: &CudaStream,
    x: Tensor<'_>,
    groups: &Groups,
    multiple: usize,
    out: TensorMut<'_>,
    padded: &mut Groups,
) -> Result<()> {
    let capacity = check(x.shape(), groups.count(), multiple, ("out", out.shape()))?;
    let count = groups.count();
    ensure!(padded.count() == count, Shape, "padded", "has {} groups, but must have {count}", padded.count());
    let mut offsets = padded.offsets_mut();
    let mut call = Call::new(stream)?;
    let params = Params {
        groups: call.groups(groups, x.shape().rows)?,
        padded_offsets: call.write_buffer("padded", (&mut offsets).into(), count + 1)?,
        multiple: multiple as u32,
        ..Params::default()
    };
    launch(call, Mode::PadGroups, x, out, capacity, params)
}

/// Undoes [`pad_groups`]. `groups` and `multiple` are the ones that it was given, so `groups` describes `out`.
/// Spare rows of `out` are left as they are.
pub fn unpad_groups(
    stream: &CudaStream,
    x: Tensor<'_>,
    groups: &Groups,
    multiple: usize,
    out: TensorMut<'_>,
) -> Result<()> {
    let rows = out.shape().rows;
    check(out.shape(), groups.count(), multiple, ("x", x.shape()))?;
    let mut call = Call::new(stream)?;
    let params =
        Params { groups: call.groups(groups, rows)?, multiple: multiple as u32, ..Params::default() };
    launch(call, Mode::UnpadGroups, x, out, rows, params)
}

/// Returns the rows of the padded buffer that a routing can reach.
pub(crate) fn check(
    packed: Shape,
    groups: usize,
    multiple: usize,
    (argument, padded): (&'static str, Shape),
) -> Result<usize> {
    padded.must_be(argument, Shape { rows: padded.rows, ..packed })?;
    let capacity = padded_capacity(packed.rows, groups, multiple)?;
    ensure!(
        padded.rows >= capacity,
        Shape,
        argument,
        "has {} rows, but padding {} rows in {groups} groups to a multiple of {multiple} can need {capacity}",
        padded.rows,
        packed.rows
    );
    Ok(capacity)
}

/// `reach` is how many rows of `out` a routing can write.
fn launch<'a>(
    mut call: Call<'a>,
    mode: Mode,
    x: Tensor<'a>,
    out: TensorMut<'a>,
    reach: usize,
    params: Params,
) -> Result<()> {
    let (row_bytes, element_bits) = (x.shape().row_bytes(), x.shape().dtype.bits() as u32);
    let (source, target) = (call.read("x", x)?, call.write("out", out)?);
    let cut = Cut::of([(&source, row_bytes), (&target, row_bytes)], params.groups.count);
    let function = call.load(Config { mode, chunking: cut.chunking })?;
    let [unpadded, most] = [params.groups.rows, reach as u32].map(|rows| cut.chunks(rows, row_bytes));
    // Even with nothing to copy, one block checks the offsets and writes the padded ones.
    let blocks = Work { groups: params.groups.count, unpadded, most }
        .blocks_with_resident(call.device(), RESIDENT)
        .max(1);
    let params =
        Params { source, target, element_bits, extent: reach as u32, is_flat: cut.is_flat.into(), ..params };
    // SAFETY: the kernel clamps the groups to the packed buffer, and the padded one holds any such routing.
    unsafe { call.launch(function, blocks, &params) }
}
