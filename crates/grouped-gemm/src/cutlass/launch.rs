//! What CUTLASS can compute, and the call into it.

use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::jit::Arch;
use fusewire_core::kernel::{Call, GroupsRecord, Matrix};
use fusewire_core::{BufferMut, Error, MAX_EXTENT, Result, ensure};

use super::linked::{self, Entry, Launch, Matrices};
use super::workspace::cutlass_workspace_len;
use crate::check::Extents;
use crate::config::{Config, Pass};
use crate::operand::Bound;
use crate::variant::{Product, Storage};

/// CUTLASS rounds an extent up to whole clusters of tiles in an `int`.
const LONGEST: usize = MAX_EXTENT - 512;

/// Refuses what CUTLASS cannot do, whatever the types. `whole_chunks` is whether the output has a multiple of 8
/// columns in every group.
pub fn check(config: Option<Config>, Extents { rows, n, k, .. }: Extents, whole_chunks: bool) -> Result<()> {
    ensure!(config.is_none(), Value, "config", "is for Fusewire's kernels, but CUTLASS is selected");
    ensure!(whole_chunks, Shape, "out", "must have a multiple of 8 columns for CUTLASS");
    let longest = rows.max(n).max(k);
    ensure!(longest <= LONGEST, Limit, "input", "has an extent of {longest}, but CUTLASS takes {LONGEST}");
    Ok(())
}

/// The caller's choice of CUTLASS, which is its workspace.
#[derive(Debug)]
pub struct Selected<'a>(pub BufferMut<'a, u8>);

impl<'a> Selected<'a> {
    /// Enqueues `product`, or refuses it. `operands` are A, B and the output with their names.
    ///
    /// # Safety
    /// `call` must be on `stream`. The operands and the groups must be bound to it, and their extents must agree
    /// and have passed [`check`].
    pub unsafe fn launch(
        self,
        stream: &CudaStream,
        call: &mut Call<'a>,
        product: Product,
        operands: [(&'static str, Bound); 3],
        groups: GroupsRecord,
        sms: usize,
    ) -> Result<()> {
        let device = *call.device();
        let entry = entry(product, operands[0].0, device.arch)?;
        for (name, operand) in &operands {
            ensure!(
                operand.storage != Storage::Gathered,
                Value,
                name,
                "is gathered, but CUTLASS has no gather"
            );
            let Matrix { rows, cols, .. } = operand.record.side.data;
            let is_empty = operand.storage != Storage::Listed && (rows == 0 || cols == 0);
            ensure!(
                operand.is_aligned() || is_empty,
                Memory,
                name,
                "has rows that do not start at multiples of 16 bytes, but CUTLASS needs them to"
            );
        }

        let needed = cutlass_workspace_len(&device, groups.count as usize)?;
        let launch = Launch {
            operands: operands.map(|(_, Bound { record, storage, .. })| Matrices {
                first: record.side.data,
                slab: record.slab,
                list: record.list,
                routed: (storage == Storage::Packed).into(),
            }),
            groups,
            depth_over_rows: (product.pass == Pass::Wgrad).into(),
            accumulate: product.accumulate.into(),
            workspace: call.write_buffer("workspace", self.0, needed)?,
            stream: stream.cu_stream(),
            multiprocessors: sms as u32,
        };
        (entry.load)().result()?;
        if call.is_warming_up() {
            return Ok(());
        }
        // SAFETY: the call has made the context current, the workspace is large enough, the groups are clamped on
        // the device, and the caller vouches for the operands.
        unsafe { (entry.launch)(&launch) }.result()
    }
}

/// The instance that computes `product`, whose first input is called `a_name`.
fn entry(product: Product, a_name: &'static str, arch: Arch) -> Result<&'static Entry> {
    // Every field is named, so that a new option cannot pass unnoticed.
    let Product {
        pass,
        dtypes: [input, _, output],
        bias,
        gelu,
        accumulate: _,
        storages: _,
        b_line_scales: _,
        b_scales: _,
        transposed,
        b_paired: _,
        form: _,
        expansion,
    } = product;
    ensure!(expansion.is_none(), DType, a_name, "meets quantized codes, but CUTLASS takes BF16 or F16");
    ensure!(!product.is_fp8(), DType, a_name, "holds {input}, but CUTLASS takes BF16 or F16");
    ensure!(
        output == input || pass == Pass::Wgrad,
        DType,
        "out",
        "holds {output}, but CUTLASS gives {input} for {pass:?}"
    );
    ensure!(bias.is_none(), Value, "bias", "is given, but CUTLASS adds none");
    ensure!(!gelu, Value, "gelu", "is given, but CUTLASS has none");
    ensure!(!transposed, Value, "transposed", "is on, but CUTLASS takes that only in Wgrad");

    let linked =
        linked::for_arch(arch)?.find(|linked| (linked.pass, linked.dtypes) == (pass, [input, output]));
    linked.map(|linked| linked.entry).ok_or_else(|| {
        Error::Unsupported(format!(
            "CUTLASS was built without {pass:?} from {input} to {output}; unset FUSEWIRE_CUTLASS_ONLY and build again"
        ))
    })
}
