//! From a checked product to the kernels' parameter, and to the request that its plan answers.

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::{Arch, Nvrtc};
use fusewire_core::kernel::{Call, GroupsRecord, PreparedDequantize, TILE, TensorMap};
use fusewire_core::{DType, Error, Groups, Result, Shape, Shaped, TensorMut};

use crate::check::Extents;
use crate::config::{BLOCK_N, Pass, Problem};
use crate::operand::{Bound, Described, Output, Role};
use crate::pair::{Features, half_of};
use crate::plan::Obstacle;
use crate::planner::Request;
use crate::schedule;
use crate::swiglu::Form;
use crate::variant::{Params, Product, Storage};
use crate::{GroupedGemm, Swiglu, widen};

/// A product whose buffers are bound to a call, and whose extents agree.
pub(crate) struct BoundGemm<'a> {
    pub call: Call<'a>,
    pub product: Product,
    pub request: Request,
    /// A, B and the output, with their names.
    pub operands: [(&'static str, Bound); 3],
    /// All but its descriptors and its raster swizzle, which follow from the plan.
    pub params: Params,
    /// The 128 x 128 tiles that the output can have, whatever the routing.
    pub most_tiles: u64,
    pub dbias: Option<TensorMut<'a>>,
    /// What expands A first, if that is MXFP8 or NVFP4.
    pub widening: Option<PreparedDequantize>,
    #[cfg(feature = "cutlass")]
    pub cutlass: Option<crate::cutlass::launch::Selected<'a>>,
}

impl<'a> GroupedGemm<'a, '_> {
    pub(crate) fn bind(
        mut self,
        stream: &'a CudaStream,
        out: Output<'a, '_>,
        extents: Extents,
    ) -> Result<BoundGemm<'a>> {
        let mut call = Call::new(stream)?;
        let (Extents { groups, rows, mut n, mut k }, mut device) = (extents, *call.device());
        device.multiprocessors = schedule::usable_sms(self.sm_budget, &device);
        let (mut inputs, out_role) = self.roles(groups);
        // The transpose of a wgrad is that of its inputs in the other order.
        let swaps = self.transposed && self.pass == Pass::Wgrad;
        if swaps {
            (self.a, self.b, n, k) = (self.b, self.a, k, n);
            inputs.reverse();
        }
        let (second, half) = match self.features {
            Features::All => (None, None),
            Features::Pair(second) => (Some(second), None),
            Features::Half(half) => (None, Some(half)),
        };
        let pair =
            second.map(|_| n.is_multiple_of(TensorMap::BOX_ROWS) && self.b.shape(0).dtype.bits() == 16);
        n *= 1 + usize::from(pair.is_some());
        if device.arch.capability() < 80 {
            let arch = device.arch;
            return Err(Error::Unsupported(format!(
                "the grouped GEMM needs sm_80 or later, but this is {arch}"
            )));
        }
        let expansion = self.expansion();
        let widened = self.a.quantized().first().filter(|_| expansion.is_some());
        let a_type = widened.map_or(self.a.shape(0).dtype, |_| DType::BF16);
        let dtypes = [a_type, self.b.shape(0).dtype, out.shape(0).dtype];
        match (self.config, expansion) {
            (Some(config), Some(expansion)) => expansion.check_config(config, &device)?,
            (Some(config), None) => config.check(a_type, &device)?,
            (None, _) => {}
        }
        let expected = self.groups.and_then(Groups::expected_rows).map_or(rows, |hint| hint.min(rows));
        let problem =
            Problem::new(self.pass, dtypes[0], groups, expected, n, k).gathered(self.a.is_gathered());

        // With a SwiGLU or half of the weights, the product fills something other than the output.
        let (form, half_of_out) =
            (self.swiglu.as_ref().map(Swiglu::form), half.filter(|_| self.pass == Pass::Forward));
        let of_swiglu = Shape::new(dtypes[2], rows, if self.pass == Pass::Forward { n } else { k });
        let filled: &dyn Described = if form.is_some() || half_of_out.is_some() { &of_swiglu } else { &out };
        let (most_tiles, whole_chunks) = (most_tiles(filled, out_role, groups), has_whole_chunks(filled));

        let (widening, mut a) = match widened {
            Some(tokens) => widen::bind(&mut call, inputs[0], tokens, self.groups, self.workspace)
                .map(|(widening, a)| (Some(widening), a))?,
            None => (None, self.a.bind(&mut call, inputs[0])?),
        };
        let mut b = self.b.bind(&mut call, inputs[1])?;
        let (swiglu, mut out) = match self.swiglu {
            Some(swiglu) => {
                let swiglu = swiglu.bind(&mut call, out)?;
                (Some(swiglu), Bound::buffer(swiglu.product, out_role))
            }
            None => (None, out.bind(&mut call, "out", out_role)?),
        };
        let codes = swiglu.and_then(|swiglu| swiglu.codes);
        let mut bias = self
            .bias
            .map(|bias| call.read("bias", bias).map(|matrix| (matrix, bias.shape().dtype)))
            .transpose()?;
        match (half, self.pass) {
            (None, _) => {}
            (Some(half), Pass::Forward) => {
                out = out.half(dtypes[2], half);
                bias = bias.map(|(matrix, dtype)| (half_of(matrix, dtype, half), dtype));
            }
            (Some(half), _) if swaps => b = b.half(dtypes[1], half),
            (Some(half), _) => a = a.half(dtypes[0], half),
        }
        let second = second.map(|second| second.bind(&mut call, inputs[1])).transpose()?;
        let second_b_map = second
            .filter(|_| pair == Some(true) && device.arch == Arch::HOPPER)
            .and_then(|second| second.map_if_aligned(dtypes[1], groups as u32));
        let operands = [(inputs[0].name, a), (inputs[1].name, b), ("out", out)];
        let saved = self.gelu.map(|saved| saved.bind(&mut call, "saved", out_role)).transpose()?;
        let listed = GroupsRecord { count: groups as u32, ..GroupsRecord::default() };
        let params = Params {
            a: a.record,
            b: b.record,
            out: out.record,
            saved: saved.map(|saved| saved.record).unwrap_or_default(),
            second_b_maps: second.map_or(0, |second| second.record.maps),
            second_b_map: second_b_map.unwrap_or_else(TensorMap::zeroed),
            bias: bias.map(|(matrix, _)| matrix).unwrap_or_default(),
            swiglu: swiglu.map(|swiglu| swiglu.record).unwrap_or_default(),
            codes: codes.unwrap_or_default(),
            groups: self.groups.map_or(Ok(listed), |groups| call.groups(groups, rows))?,
            out_features: n as u32,
            in_features: k as u32,
            rotates_k: (!self.batch_invariant).into(),
            most_tiles: most_tiles as u32,
            ..Params::zeroed()
        };
        let product = Product {
            pass: self.pass,
            dtypes,
            storages: [a.storage, b.storage, out.storage],
            b_line_scales: expansion.is_none() && self.b.has_line_scales(groups),
            expansion,
            b_scales: self.b.stored().first().map(|weights| weights.scales().shape().dtype),
            bias: bias.map(|(_, dtype)| dtype),
            gelu: saved.is_some(),
            accumulate: self.accumulate,
            // FP8 products have codes of their own for each order.
            transposed: self.transposed && !swaps && dtypes[0].bits() == 16,
            b_paired: pair.is_some(),
            form: form.unwrap_or(Form::SWIGLU),
        };

        #[cfg(feature = "cutlass")]
        if self.cutlass.is_some() {
            fusewire_core::ensure!(
                pair.is_none(),
                Value,
                "weights",
                "are two tensors, but CUTLASS takes one"
            );
            crate::cutlass::launch::check(self.config, extents, whole_chunks)?;
        }
        let request = Request {
            config: self.config,
            batch_invariant: self.batch_invariant,
            bias: product.bias.is_some(),
            #[cfg(feature = "cutlass")]
            cutlass: self.cutlass.is_some(),
            loads: load_obstacle(&operands, || device.arch == Arch::HOPPER && lacks_descriptor_fence()),
            stores: out.obstacle("out").or((!whole_chunks).then_some(Obstacle::PartialChunks)),
            whole_chunks: a.has_whole_chunks(dtypes[0]) && b.has_whole_chunks(dtypes[1]),
            b_line_scales: product.b_line_scales,
            expansion,
            output: dtypes[2],
            gelu: product.gelu,
            accumulate: product.accumulate,
            swiglu: swiglu.map(|swiglu| swiglu.can_fuse(self.pass, product.form) && half.is_none()),
            quantizes: codes.is_some(),
            pair: pair.map(|_| second_b_map.is_some()),
            ..Request::plain(problem, device)
        };
        Ok(BoundGemm {
            call,
            product,
            request,
            operands,
            params,
            most_tiles,
            dbias: self.dbias,
            widening,
            #[cfg(feature = "cutlass")]
            cutlass: self.cutlass,
        })
    }
}

/// What keeps TMA from loading the inputs among `operands`. `lacks_fence` is asked only where there is a list.
fn load_obstacle(
    operands: &[(&'static str, Bound); 3],
    lacks_fence: impl FnOnce() -> bool,
) -> Option<Obstacle> {
    let has_list = operands.iter().any(|(_, operand)| operand.storage == Storage::Listed);
    if has_list && lacks_fence() {
        return Some(Obstacle::NoDescriptorFence);
    }
    operands[..2].iter().find_map(|(name, input)| input.obstacle(name))
}

/// `TensorMap::CAN_ACQUIRE` in `hopper.cuh`, for the compiler at hand. Without one, kernels that were built ahead of
/// time have passed that check already.
fn lacks_descriptor_fence() -> bool {
    static LACKS: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    *LACKS.get_or_init(|| Nvrtc::get().is_ok_and(|nvrtc| nvrtc.version() < (12, 3)))
}

/// Whether every row is whole chunks of 16 bytes, in 16 bits.
fn has_whole_chunks(out: &dyn Described) -> bool {
    (0..out.listed().unwrap_or(1)).all(|index| out.shape(index).cols.is_multiple_of(8))
}

fn most_tiles(out: &dyn Described, role: Role, groups: usize) -> u64 {
    let tiles = |index: usize| {
        let Shape { rows, cols, .. } = out.shape(index);
        let row_tiles = match (out.listed(), role) {
            (Some(_), _) => rows.div_ceil(TILE),
            (None, Role::Tokens) => (rows + groups.min(rows) * (TILE - 1)) / TILE,
            (None, Role::Weights(_)) => groups * (rows / groups).div_ceil(TILE),
        };
        (row_tiles * cols.div_ceil(BLOCK_N)) as u64
    };
    (0..out.listed().unwrap_or(1)).map(tiles).sum()
}

#[cfg(test)]
mod tests {
    use fusewire_core::kernel::Matrix;

    use super::*;

    #[test]
    fn any_list_needs_the_descriptor_fence() {
        let buffer = Bound::buffer(Matrix { address: 256, pitch: 128, rows: 64, cols: 64 }, Role::Tokens);
        assert_eq!(load_obstacle(&[("x", buffer); 3], || unreachable!("buffers need no compiler")), None);
        for index in 0..3 {
            let mut operands = [("x", buffer); 3];
            operands[index].1.storage = Storage::Listed;
            assert_eq!(load_obstacle(&operands, || true), Some(Obstacle::NoDescriptorFence));
            assert_eq!(load_obstacle(&operands, || false), None);
        }
    }
}
