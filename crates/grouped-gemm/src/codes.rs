//! FP8 outputs, which the epilogue casts straight after the activation.

use bytemuck::{Pod, Zeroable};
use fusewire_core::kernel::{Call, Side};
use fusewire_core::{
    DType, Direction, Grouping, Layout, Quantized, Result, Scaling, Shape, TensorMut, ensure, mirror,
};

use crate::Pass;

pub(crate) type Codes<'a> = Quantized<TensorMut<'a>>;

/// `SwigluCodes` in `swiglu.cuh`.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct CodesRecord {
    rowwise: Side,
    columnwise: Side,
    units: Side,
    units_scaling: u32,
    unused: u32,
}

mirror!(CodesRecord { rowwise, columnwise, units, units_scaling, unused });

impl CodesRecord {
    pub fn bind<'a>(call: &mut Call<'a>, out: Codes<'a>, units: Option<Codes<'a>>) -> Result<Self> {
        let [rowwise, columnwise] = call.write_quantized("out", out)?.sides;
        let units_scaling =
            units.as_ref().map_or(Scaling::Block1x128, |units| units.layout().scaling()) as u32;
        let units = units.map(|units| call.write_quantized("unit_codes", units)).transpose()?;
        let units = units.unwrap_or_default().sides[Direction::Columnwise as usize];
        Ok(Self { rowwise, columnwise, units, units_scaling, unused: 0 })
    }

    /// Whether a thread's eight codes can be stored as one word.
    pub fn is_aligned(&self) -> bool {
        [self.rowwise, self.columnwise, self.units].iter().all(|side| side.data.is_aligned(8))
    }
}

/// The BF16 matrix that is cast to `codes`.
pub(crate) fn source_of(codes: &Codes<'_>) -> Shape {
    Shape { dtype: DType::BF16, ..codes.layout().shape() }
}

/// Checks the output of `pass` for `groups`.
pub(crate) fn check_out(out: &Codes<'_>, pass: Pass, groups: usize) -> Result<()> {
    check_layout("out", out.layout(), Scaling::Block1x128, groups)?;
    let is_written = pass == Pass::Dgrad || out.part(Direction::Columnwise).is_none();
    ensure!(
        is_written,
        Value,
        "out",
        "has a Columnwise part, but the forward pass writes only Rowwise codes"
    );
    Ok(())
}

/// Checks the codes of the units that the backward pass computes again.
pub(crate) fn check_units(units: &Codes<'_>, groups: usize) -> Result<()> {
    let is_tiled = units.layout().scaling() == Scaling::Block128x128;
    let scaling = if is_tiled { Scaling::Block128x128 } else { Scaling::Block1x128 };
    check_layout("unit_codes", units.layout(), scaling, groups)?;
    let is_written = units.part(Direction::Rowwise).is_none();
    ensure!(is_written, Value, "unit_codes", "has a Rowwise part, but only Columnwise codes are written");
    Ok(())
}

fn check_layout(argument: &'static str, layout: Layout, scaling: Scaling, groups: usize) -> Result<()> {
    let wanted =
        Layout::grouped(Shape { dtype: DType::E4M3, ..layout.shape() }, scaling, Grouping::Routed(groups))?;
    ensure!(layout == wanted, Value, argument, "is {layout}, but must be {wanted}");
    Ok(())
}
