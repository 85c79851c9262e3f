//! MXFP8 and NVFP4 tokens, expanded to BF16 ahead of their product. Tensor cores take only one operand from registers,
//! and this one is read again for every column of tiles. Codes times their block's scale are exact in BF16.

use fusewire_core::kernel::{Call, Matrix, PreparedDequantize};
use fusewire_core::{BufferMut, DType, Direction, Error, Groups, Quantized, Result, Rule, Shape, Tensor};

use crate::operand::{Bound, Input};

/// Rows start at multiples of this many bytes, and so does the first.
const ALIGNMENT: usize = 128;

/// The bytes of workspace that a product needs if its first input is MXFP8 or NVFP4 of this `layout`. wgrad reads the
/// columnwise part, and the other passes the rowwise one. A transposed wgrad takes `x` for its first input.
pub fn expansion_workspace_len(layout: fusewire_core::Layout, direction: Direction) -> usize {
    let shape = layout.data_shape(direction);
    shape.rows.saturating_mul(pitch_of(shape)).saturating_add(ALIGNMENT)
}

fn pitch_of(codes: Shape) -> usize {
    DType::BF16.bytes(codes.cols).next_multiple_of(ALIGNMENT)
}

/// Prepares the expansion of `tokens` into `workspace`, and returns it with the operand that it makes.
pub(crate) fn bind<'a>(
    call: &mut Call<'a>,
    Input { name, direction, .. }: Input,
    tokens: &Quantized<Tensor<'a>>,
    groups: Option<&'a Groups>,
    workspace: Option<BufferMut<'a, u8>>,
) -> Result<(PreparedDequantize, Bound)> {
    let (layout, len) = (tokens.layout(), expansion_workspace_len(tokens.layout(), direction));
    let missing = || {
        let problem = format!("is missing, but {name} is {layout}, which needs {len} bytes");
        Error::invalid("workspace", Rule::Value, problem)
    };
    let address = call.write_buffer("workspace", workspace.ok_or_else(missing)?, len)?;
    let shape = layout.data_shape(direction);
    let values = Matrix {
        address: address.next_multiple_of(ALIGNMENT as u64),
        pitch: pitch_of(shape) as u64,
        rows: shape.rows as u32,
        cols: shape.cols as u32,
    };
    let side = call.read_side(name, tokens, direction)?;
    let dequantize = PreparedDequantize::of_blocks(call, layout, direction, groups, side, values)?;
    let mut bound = Bound::tokens(values, direction);
    bound.record.side.amax = side.amax;
    Ok((dequantize, bound))
}
