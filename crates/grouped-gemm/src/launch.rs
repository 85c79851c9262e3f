//! From a bound product to its plan, and from the plan to launches.

use std::sync::{Mutex, PoisonError};

use bytemuck::Zeroable;
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, ColumnSums, Summands, TensorMap, Work};
use fusewire_core::{Error, Result, Shape, Shaped};

use crate::bind::BoundGemm;
use crate::config::Pass;
use crate::operand::{Bound, Role};
use crate::plan::{Choice, Epilogue, Obstacle, Plan};
use crate::planner::Request;
use crate::schedule;
use crate::swiglu::SwigluPass;
use crate::variant::{Hopper, Portable, Storage};

impl BoundGemm<'_> {
    /// Makes the plan, and completes the parameter for it.
    pub fn plan(&mut self) -> Plan {
        let (groups, wgrad) = (self.params.groups.count, self.product.pass == Pass::Wgrad);
        let a_box_rows = self
            .product
            .expansion
            .zip(self.request.plan().config())
            .map(|(it, config)| it.a_box_rows(config));
        let (plan, maps) = plan_with_descriptors(self.request, |index| {
            let (name, operand) = self.described(index);
            let box_rows = a_box_rows.filter(|_| index == 0).unwrap_or(TensorMap::BOX_ROWS);
            operand.map(self.product.dtypes[index], groups, wgrad && index < 2, box_rows).map_err(|_| name)
        });
        [self.params.a_map, self.params.b_map, self.params.out_map] = maps;
        self.params.raster_swizzle = plan.config().map_or(0, |config| config.band as u32);
        self.params.takes_turns = schedule::takes_turns(&self.request.problem).into();
        plan
    }

    /// The operand behind a TMA descriptor. An epilogue that differentiates an activation stores without one, and loads
    /// `saved` through the output's.
    fn described(&self, index: usize) -> (&'static str, Bound) {
        let is_backward = index == 2 && self.product.pass == Pass::Dgrad && self.request.swiglu.is_some();
        if is_backward && !self.request.plan().separate_swiglu {
            return ("saved", Bound::buffer(self.params.swiglu.saved, Role::Tokens));
        }
        self.operands[index]
    }

    /// `stream` is the one that it was bound on.
    #[cfg_attr(
        not(feature = "cutlass"),
        expect(unused_variables, reason = "only CUTLASS launches by other means")
    )]
    pub fn launch(mut self, stream: &CudaStream) -> Result<()> {
        let plan = self.plan();
        if self.request.quantizes && !plan.can_quantize() && self.params.groups.rows > 0 {
            return Err(Error::Unsupported(format!(
                "out is FP8, which needs the Hopper kernel's epilogue: {plan}"
            )));
        }
        if plan.is_fallback() {
            warn_once(plan);
        }
        // Every kernel is loaded before the first is launched.
        let dbias = self.column_sums()?;
        let swiglu = plan
            .separate_swiglu
            .then(|| SwigluPass::new(&self.call, self.product, &self.params))
            .transpose()?;

        // SAFETY: the extents of all operands agree, all are bound to the call, the descriptors cover those buffers,
        // and the kernels clamp the groups and the indices to them.
        unsafe {
            let widening = self.widening.take();
            let widen = |call: &Call<'_>| widening.map_or(Ok(()), |widening| widening.launch(call));
            match plan.kernel {
                Choice::Hopper(config, _)
                    if let Some(kernel) = Hopper::of(self.product, &plan, self.call.device()) =>
                {
                    let cluster = config.cluster * plan.slices;
                    let function = self.call.load(kernel)?.in_clusters_of(cluster as u32);
                    widen(&self.call)?;
                    self.call.launch(function, self.persistent_blocks(cluster), &self.params)?;
                }
                Choice::Portable(_) => {
                    let kernel = Portable { product: self.product, aligned: !plan.realigns };
                    let blocks =
                        Work::exactly(self.most_tiles, self.params.groups.count).blocks(self.call.device());
                    let function = self.call.load(kernel)?;
                    widen(&self.call)?;
                    self.call.launch(function, blocks, &self.params)?;
                }
                #[cfg(feature = "cutlass")]
                Choice::Cutlass if let Some(cutlass) = self.cutlass => {
                    cutlass.launch(
                        stream,
                        &mut self.call,
                        self.product,
                        self.operands,
                        self.params.groups,
                        self.request.device.multiprocessors,
                    )?;
                }
                _ => {}
            }
            swiglu.map_or(Ok(()), |swiglu| swiglu.launch(&self.call))?;
            dbias.map_or(Ok(()), |dbias| dbias.launch(&self.call))
        }
    }

    /// A block for each SM of the budget, unless there are too few tiles.
    fn persistent_blocks(&self, cluster: usize) -> u64 {
        let resident = schedule::resident_clusters(cluster, &self.request.device);
        let clusters = resident.min(Hopper::MOST_BLOCKS / cluster).max(1);
        (clusters as u64).min(2 * self.most_tiles) * cluster as u64
    }

    /// The kernel that gives `dbias`, if that is wanted.
    fn column_sums(&mut self) -> Result<Option<ColumnSums>> {
        let Some(dbias) = self.dbias.take() else { return Ok(None) };
        let ([(name, a), (_, b), _], groups) = (self.operands, self.params.groups);
        let dy = if name == "dy" { a } else { b };
        let summands = match dy.storage {
            Storage::Listed => Summands::Listed(dy.record.list),
            _ => Summands::Routed(dy.record.side.data, groups),
        };
        let shape = Shape { dtype: self.product.dtypes[0], ..dbias.shape() };
        ColumnSums::new(&mut self.call, summands, shape, dbias, 0).map(Some)
    }
}

/// Plans `request`, and has `describe` make the TMA descriptors that the plan needs, of A, B and the output. It fails
/// with the operand's name.
///
/// FP8 dgrad and 16-bit wgrad have slabs that overlap. Drivers accept that, but their documentation describes only
/// nested strides, so a refusal leads to another plan.
fn plan_with_descriptors(
    mut request: Request,
    describe: impl Fn(usize) -> Result<TensorMap, &'static str>,
) -> (Plan, [TensorMap; 3]) {
    let mut maps = [TensorMap::zeroed(); 3];
    let plan = request.plan();
    let needed = match plan.kernel {
        Choice::Hopper(_, Epilogue::DirectStore) => 2,
        Choice::Hopper(..) => 3,
        _ => 0,
    };
    for (index, map) in maps.iter_mut().enumerate().take(needed).skip(if plan.realigns { 2 } else { 0 }) {
        match describe(index) {
            Ok(described) => *map = described,
            Err(name) if index < 2 => request.loads = Some(Obstacle::DescriptorRefused(name)),
            Err(name) => request.stores = Some(Obstacle::DescriptorRefused(name)),
        }
    }
    (request.plan(), maps)
}

fn warn_once(plan: Plan) {
    static WARNED: Mutex<Vec<Option<Obstacle>>> = Mutex::new(Vec::new());
    let mut warned = WARNED.lock().unwrap_or_else(PoisonError::into_inner);
    if !warned.contains(&plan.obstacle) {
        warned.push(plan.obstacle);
        tracing::warn!("a grouped GEMM runs slower than it could: {plan}");
    }
}

#[cfg(test)]
mod tests {
    use fusewire_core::{DType, Device};

    use super::*;
    use crate::Problem;

    #[test]
    fn a_refused_descriptor_leads_to_a_kernel_that_needs_none() {
        let problem = Problem::new(Pass::Wgrad, DType::BF16, 8, 4096, 1024, 1024);
        for (refused, wanted) in [(0, "Portable"), (1, "Portable"), (2, "direct store")] {
            let describe = |index| if index == refused { Err("it") } else { Ok(TensorMap::zeroed()) };
            let plan = plan_with_descriptors(Request::plain(problem, Device::H100), describe).0.to_string();
            assert!(plan.contains(wanted) && plan.ends_with("refused a TMA descriptor for it"), "{plan}");
        }
    }
}
