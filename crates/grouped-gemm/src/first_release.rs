//! Today's kernels for a program that was recorded with the first release.
//!
//! A recorded name gives the product and hints at the call. So today's planner is asked about a spread of calls, each of
//! which that release would have given the same name.

use fusewire_core::jit::Unit;
use fusewire_core::kernel::Kernel;
use fusewire_core::{DType, Device};

use crate::config::{BLOCK_N, Backend, Config, Pass, Problem};
use crate::plan::{Choice, Obstacle};
use crate::planner::Request;
use crate::swiglu::Form;
use crate::variant::{Hopper, Portable, Product, Storage};

const DEVICE: Device = Device::H100;

/// The variants that can run in the place of the first release's GEMM that displayed as `name`. It fails with a constant
/// that is missing or has no such value. `EXIT=Exit::Codes` stands for a SwiGLU whose output is now FP8.
pub fn first_release_successors(name: &str) -> Result<Vec<Unit>, &'static str> {
    let name = Name(name);
    let product = name.product()?;
    let is_portable = name.0.contains("portable_gemm.cu");
    let requests = if is_portable { of_portable(name, product) } else { of_hopper(name, product) }?;

    let mut units: Vec<Unit> = Vec::new();
    let mut plans = Vec::new();
    for plan in requests.iter().map(Request::plan) {
        if plans.contains(&plan) {
            continue;
        }
        plans.push(plan);
        let unit = match plan.kernel {
            Choice::Portable(_) => Some(Portable { product, aligned: !plan.realigns }.unit()),
            _ => Hopper::of(product, &plan, &DEVICE).map(|kernel| kernel.unit()),
        };
        units.extend(unit.filter(|unit| units.iter().all(|known| known.constants != unit.constants)));
    }
    Ok(units)
}

/// The calls that got the tiles in `name`, by that release's choice or by a config of their own.
fn of_hopper(name: Name<'_>, product: Product) -> Result<Vec<Request>, &'static str> {
    let (tile_rows, cluster) = (name.number("TILE_ROWS")?, name.number("CLUSTER")?);
    let exit = name.one_of("EXIT", ["Slices", "Boxes", "Swiglu", "Codes"], |exit| format!("Exit::{exit}"))?;
    let with_exit = |request: Request| Request {
        swiglu: matches!(exit, "Swiglu" | "Codes").then_some(true),
        quantizes: exit == "Codes",
        ..request
    };

    let is_gathered = product.storages[0] == Storage::Gathered;
    let has_tiles = |request: &Request| {
        let (rows, blocks) = first_tiles(&request.problem);
        rows == tile_rows && (is_gathered || blocks == cluster)
    };
    let mut requests: Vec<Request> = spread(product).filter(has_tiles).map(with_exit).collect();
    let stages = name.number("STAGES")?;
    let config = Config { backend: Backend::Hopper, tile_rows, cluster, stages, band: 1 };
    config.check(product.dtypes[0], &DEVICE).map_err(|_| "STAGES")?;
    requests.extend(
        spread(product).take(1).map(|request| Request { config: Some(config), ..with_exit(request) }),
    );
    Ok(if exit == "Slices" { with_any_output(requests) } else { requests })
}

/// The portable kernel ran on other GPUs, on request, and for inputs that were unaligned or empty.
fn of_portable(name: Name<'_>, product: Product) -> Result<Vec<Request>, &'static str> {
    let (is_aligned, loads) = (name.flag("ALIGNED")?, Some(Obstacle::Unaligned("x")));
    let portable = spread(product).take(1).flat_map(|request| {
        [is_aligned, false].map(|whole_chunks| Request {
            config: Some(Config::PORTABLE),
            whole_chunks,
            ..request
        })
    });
    let unaligned = spread(product).filter(|_| !is_aligned).map(|request| Request { loads, ..request });
    Ok(with_any_output(portable.chain(unaligned).collect()))
}

fn with_any_output(requests: Vec<Request>) -> Vec<Request> {
    let stores = Some(Obstacle::PartialChunks);
    requests.into_iter().flat_map(|request| [request, Request { stores, ..request }]).collect()
}

/// Calls of `product` on both sides of every limit in the planner.
fn spread(product: Product) -> impl Iterator<Item = Request> {
    const WIDTHS: [usize; 8] = [64, 128, 192, 256, 384, 1024, 4096, 1 << 16];
    let Product { pass, dtypes, storages, b_line_scales, bias, gelu, accumulate, .. } = product;
    let routings = [1, 3, 8, 24, 128]
        .into_iter()
        .flat_map(|groups| [1, 64, 96, 128, 192, 256, 1024, 1 << 16].map(|tokens| (groups, groups * tokens)));
    let widths = WIDTHS.into_iter().flat_map(|n| WIDTHS.map(|k| (n, k)));
    routings.flat_map(move |routing| widths.clone().map(move |widths| (routing, widths))).map(
        move |((groups, rows), (n, k))| {
            let problem = Problem::new(pass, dtypes[0], groups, rows, n, k);
            let plain = Request::plain(problem.gathered(storages[0] == Storage::Gathered), DEVICE);
            Request { b_line_scales, output: dtypes[2], bias: bias.is_some(), gelu, accumulate, ..plain }
        },
    )
}

/// The height and the cluster that the first release chose, where nothing was gathered.
fn first_tiles(problem: &Problem) -> (usize, usize) {
    let (rows, cols, _) = problem.typical_product();
    let col_tiles = cols.div_ceil(BLOCK_N);
    let wanted = if problem.pass == Pass::Wgrad { rows } else { 2 * rows };
    let mut height = wanted.clamp(1, 256).next_multiple_of(64);
    while height > 128 && rows.div_ceil(height) * col_tiles * problem.groups < DEVICE.multiprocessors {
        height -= 64;
    }
    (height, if height > 64 && (col_tiles.is_multiple_of(2) || col_tiles > 16) { 2 } else { 1 })
}

/// Like `grouped-gemm/hopper_gemm.cu [PASS=Pass::Forward R_INPUT=BF16 ...]`.
#[derive(Clone, Copy)]
struct Name<'a>(&'a str);

impl<'a> Name<'a> {
    fn product(self) -> Result<Product, &'static str> {
        use DType::{BF16, E4M3, E5M2, F16, F32};
        use Storage::{Gathered, Listed, Packed, Padded, Stacked};

        let dtype = |constant| self.one_of(constant, [F32, F16, BF16, E4M3, E5M2], |it| it.to_string());
        let storage = |constant| {
            self.one_of(constant, [Packed, Padded, Stacked, Listed, Gathered], |it| {
                format!("Storage::{it:?}")
            })
        };
        Ok(Product {
            pass: self
                .one_of("PASS", [Pass::Forward, Pass::Dgrad, Pass::Wgrad], |it| format!("Pass::{it:?}"))?,
            dtypes: [dtype("R_INPUT")?, dtype("C_INPUT")?, dtype("OUTPUT")?],
            storages: [storage("R_STORAGE")?, storage("C_STORAGE")?, storage("OUT_STORAGE")?],
            b_line_scales: self.flag("C_LINE_SCALES")?,
            bias: (self.text("BIAS")? != "NoBias").then(|| dtype("BIAS")).transpose()?,
            gelu: self.flag("GELU")?,
            accumulate: self.flag("ACCUMULATE")?,
            b_scales: None,
            expansion: None,
            transposed: false,
            b_paired: false,
            form: Form::SWIGLU,
        })
    }

    fn text(self, constant: &'static str) -> Result<&'a str, &'static str> {
        let mut pairs = self.0.split([' ', '[', ']']);
        pairs.find_map(|pair| pair.strip_prefix(constant)?.strip_prefix('=')).ok_or(constant)
    }

    fn number(self, constant: &'static str) -> Result<usize, &'static str> {
        self.text(constant)?.parse().map_err(|_| constant)
    }

    fn flag(self, constant: &'static str) -> Result<bool, &'static str> {
        self.text(constant)?.parse().map_err(|_| constant)
    }

    fn one_of<T: Copy, const N: usize>(
        self,
        constant: &'static str,
        values: [T; N],
        spell: impl Fn(T) -> String,
    ) -> Result<T, &'static str> {
        let text = self.text(constant)?;
        values.into_iter().find(|&value| spell(value) == text).ok_or(constant)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn name(kernel: &str, pass: Pass, output: DType, own: &str) -> String {
        let [b, out] = if pass == Pass::Wgrad { ["Packed", "Stacked"] } else { ["Stacked", "Packed"] };
        format!(
            "grouped-gemm/{kernel}_gemm.cu [PASS=Pass::{pass:?} R_INPUT=BF16 C_INPUT=BF16 OUTPUT={output} \
             R_STORAGE=Storage::Packed C_STORAGE=Storage::{b} OUT_STORAGE=Storage::{out} C_LINE_SCALES=false \
             BIAS=NoBias GELU=false ACCUMULATE=false {own}]"
        )
    }

    /// The calls are others than those of `spread`.
    #[test]
    fn a_recorded_name_leads_to_the_kernel_that_its_call_gets_today() {
        let mut successors: HashMap<String, Vec<Unit>> = HashMap::new();
        let (passes, outputs) = ([Pass::Forward, Pass::Dgrad, Pass::Wgrad], [DType::BF16, DType::F32]);
        for case in 0..3000 {
            let size = |prime: usize, most: usize| 1 + ((case * prime % most) >> (case / prime % 7));
            let (pass, output, is_aligned) = (passes[case % 3], outputs[case / 3 % 2], case / 6 % 4 > 0);
            let (groups, n, k) = (size(11, 67), 8 * size(13, 1009), 8 * size(17, 1013));
            let problem = Problem::new(pass, DType::BF16, groups, groups * size(19, 4001), n, k);
            let (rows, cluster) = first_tiles(&problem);
            let exit = if output == DType::F32 { "Slices" } else { "Boxes" };
            let tiles = format!("TILE_ROWS={rows} STAGES=2 EXIT=Exit::{exit} CLUSTER={cluster}");
            let (kernel, own) = if is_aligned { ("hopper", &*tiles) } else { ("portable", "ALIGNED=false") };
            let recorded = name(kernel, pass, output, own);

            let loads = (!is_aligned).then_some(Obstacle::Unaligned("x"));
            let plan = Request { output, loads, ..Request::plain(problem, DEVICE) }.plan();
            let needed = Hopper::of(Name(&recorded).product().unwrap(), &plan, &DEVICE).unwrap().unit();
            let units =
                successors.entry(recorded).or_insert_with_key(|it| first_release_successors(it).unwrap());
            assert!(
                units.iter().any(|unit| unit.constants == needed.constants),
                "{problem:?} needs {needed}"
            );
            assert!(units.len() <= 6, "{} kernels stand for {problem:?}", units.len());
        }
    }

    #[test]
    fn a_bad_constant_is_named() {
        let of = |own| first_release_successors(&name("hopper", Pass::Forward, DType::BF16, own)).map(|_| ());
        assert_eq!(of("TILE_ROWS=64 STAGES=8 EXIT=Exit::Boxes CLUSTER=1"), Ok(()));
        assert_eq!(of("TILE_ROWS=64 STAGES=8 EXIT=$(id) CLUSTER=1"), Err("EXIT"));
        assert_eq!(of("TILE_ROWS=64 STAGES=80 EXIT=Exit::Boxes CLUSTER=1"), Err("STAGES"));
        assert_eq!(of("STAGES=8 EXIT=Exit::Boxes CLUSTER=1"), Err("TILE_ROWS"));
    }
}
