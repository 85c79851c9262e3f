//! The list of this crate's variants, which are compiled with no GPU.

use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;
use fusewire_core::{DType, Device, Direction, variants};

use crate::config::{BLOCK_N, Pass, Problem};
use crate::expansion::{Expansion, Format};
use crate::plan::Obstacle;
use crate::planner::Request;
use crate::swiglu::{self, Form};
use crate::variant::{Hopper, Portable, Product, Storage};

/// Every product that the checks let through, with the bias in the output's type. Stored weights join in with the
/// plainest product only.
fn products() -> Vec<Product> {
    use DType::{BF16, E4M3, E5M2, F16, F32};
    use Storage::{Gathered, Listed, Packed, Padded, Stacked};

    let fp8 = [[E4M3, E4M3], [E5M2, E4M3], [E4M3, E5M2], [E5M2, E5M2]];
    let fp8 = fp8.into_iter().flat_map(|[a, b]| [[a, b, F32], [a, b, F16], [a, b, BF16]]);
    let dtypes: Vec<[DType; 3]> =
        fp8.chain([[F16, F16, F32], [F16; 3], [BF16, BF16, F32], [BF16; 3]]).collect();
    let of_pass = |pass: Pass, fp8: bool| {
        let one_buffer: &[Storage] = match (fp8, pass) {
            (false, _) => &[Gathered, Packed],
            (true, Pass::Wgrad) => &[Padded],
            (true, _) => &[Packed],
        };
        let mut tokens = vec![[Listed; 2]];
        for &first in one_buffer {
            let seconds = if pass == Pass::Wgrad { one_buffer } else { &[Packed] };
            tokens.extend(seconds.iter().map(|&second| [first, second]));
        }
        let with = |[a, b]: [Storage; 2], weights: Storage| {
            if pass == Pass::Wgrad { [a, b, weights] } else { [a, weights, b] }
        };
        tokens
            .into_iter()
            .flat_map(move |tokens| [Listed, Stacked].map(|weights| with(tokens, weights)))
            .collect::<Vec<_>>()
    };
    let flags = [true, false];
    let mut all = Vec::new();
    for pass in [Pass::Wgrad, Pass::Dgrad, Pass::Forward] {
        all.extend(variants!(Product {
            pass: &[pass],
            dtypes: &dtypes,
            storages: &of_pass(pass, dtypes[0].bits() == 8),
            b_line_scales: &flags,
            b_scales: &[None],
            expansion: &[None],
            bias: &[Some(dtypes[2]), None],
            gelu: &flags,
            accumulate: &flags,
            transposed: &[false],
            b_paired: &[false],
            form: &[Form::SWIGLU],
        }));
    }
    all.retain(|p| {
        let epilogue =
            if p.pass == Pass::Forward { !(p.gelu && p.accumulate) } else { !p.gelu && p.bias.is_none() };
        epilogue && (p.is_fp8() || !p.b_line_scales)
    });
    let plain = all.iter().filter(|p| p.pass == Pass::Forward && p.is_fp8() && p.is_default());
    let stored = plain.flat_map(|&plain| {
        [(F32, Stacked, false), (BF16, Listed, true)].map(|(scales, weights, b_line_scales)| Product {
            storages: [Packed, weights, Packed],
            b_line_scales,
            b_scales: Some(scales),
            ..plain
        })
    });
    stored.chain(all.iter().copied()).collect()
}

/// A forward product and a dgrad for each way in which experts differ from plain SwiGLU. Those ways are independent of
/// all other options, so they are not combined with them.
fn of_other_experts(products: &[Product]) -> Vec<Product> {
    let is_plain = |p: &&Product| {
        p.is_default() && !p.is_fp8() && p.storages == [Storage::Packed, Storage::Stacked, Storage::Packed]
    };
    let [interleaved, ungated] = Form::SAMPLES;
    let others = |&plain: &Product| {
        [
            Product { form: interleaved, transposed: true, ..plain },
            Product { form: ungated, ..plain },
            Product { b_paired: true, ..plain },
        ]
    };
    products.iter().filter(is_plain).filter(|p| p.pass != Pass::Wgrad).flat_map(others).collect()
}

/// The variants that write FP8: SwiGLU at every height, and the other forms at the highest.
fn quantizing(products: &[Product]) -> Vec<Hopper> {
    let plain = |p: &&Product| p.is_fp8() && p.is_default() && p.pass != Pass::Wgrad;
    let heights = [1, 64, 96, 1024].map(|tokens| (Form::SWIGLU, tokens));
    let mut all = Vec::new();
    for &product in products.iter().filter(plain) {
        for (form, tokens) in Form::SAMPLES.map(|form| (form, 1024)).into_iter().chain(heights) {
            let problem = Problem::new(product.pass, DType::E4M3, 128, 128 * tokens, 4096, 4096);
            let request =
                Request { swiglu: Some(true), quantizes: true, ..Request::plain(problem, Device::H100) };
            all.extend(Hopper::of(Product { form, ..product }, &request.plan(), &Device::H100));
        }
    }
    all.dedup();
    all
}

/// A product for each way to read codes and their scales, with the tokens of a group. The two on a checkpoint's NVFP4 get
/// the SwiGLU epilogues.
fn expanding(products: &[Product]) -> Vec<(Product, usize)> {
    use DType::{BF16, E2M1, E4M3, E8M0, F32};
    use Direction::{Columnwise, Rowwise};
    use Format::{Fp8, Mxfp4, Mxfp8, Nvfp4};

    let ways = [
        (Pass::Forward, Mxfp4, Rowwise, Some(E8M0), 1024),
        (Pass::Forward, Nvfp4, Rowwise, Some(E4M3), 1),
        (Pass::Dgrad, Nvfp4, Rowwise, Some(E4M3), 1),
        (Pass::Dgrad, Fp8, Rowwise, Some(F32), 1),
        (Pass::Wgrad, Mxfp8, Columnwise, None, 1024),
        (Pass::Wgrad, Nvfp4, Columnwise, None, 1024),
    ];
    let product = |(pass, format, direction, b_scales, tokens)| {
        let plain = products.iter().find(|p| p.pass == pass && p.is_fp8() && p.is_default())?;
        let expansion = Some(Expansion { format, pass, along_rows: pass == Pass::Forward, direction });
        let dtypes = [BF16, if matches!(format, Mxfp4 | Nvfp4) { E2M1 } else { E4M3 }, BF16];
        Some((Product { dtypes, b_line_scales: false, b_scales, expansion, ..*plain }, tokens))
    };
    ways.into_iter().filter_map(product).collect()
}

/// A problem that is split along K, with one tile of `rows`.
fn one_deep_tile(pass: Pass, dtype: DType, rows: usize) -> Problem {
    const DEEP: usize = 1 << 16;
    match pass {
        Pass::Forward => Problem::new(pass, dtype, 1, rows, BLOCK_N, DEEP),
        Pass::Dgrad => Problem::new(pass, dtype, 1, rows, DEEP, BLOCK_N),
        Pass::Wgrad => Problem::new(pass, dtype, 1, DEEP, rows, BLOCK_N),
    }
}

/// What the planner chooses for `product` at every height: aligned or not, with few tiles or many, with a SwiGLU or none.
fn planned(product: Product) -> Vec<Hopper> {
    let Product { pass, dtypes, storages, b_line_scales, gelu, accumulate, .. } = product;
    let swiglus: &[_] = if storages[2] == Storage::Packed { &[Some(true), None] } else { &[None] };
    let mut kernels = Vec::new();
    for (&swiglu, tokens) in
        swiglus.iter().flat_map(|swiglu| [1, 64, 96, 1024].map(|tokens| (swiglu, tokens)))
    {
        let plain =
            Request::plain(Problem::new(pass, dtypes[0], 128, 128 * tokens, 4096, 4096), Device::H100);
        let request = Request { b_line_scales, output: dtypes[2], gelu, accumulate, swiglu, ..plain };
        let unaligned = Request { loads: Some(Obstacle::Unaligned("x")), ..request };
        let few_tiles = Request { problem: one_deep_tile(pass, dtypes[0], tokens), swiglu: None, ..request };
        for plan in [unaligned, few_tiles, request].map(|request| request.plan()) {
            let kernel = Hopper::of(product, &plan, &Device::H100).filter(|_| !plan.separate_swiglu);
            if let Some(kernel) = kernel.filter(|kernel| !kernels.contains(kernel)) {
                kernels.push(kernel);
            }
        }
    }
    kernels
}

/// The variants of this crate's kernels that `arch` can have.
pub fn catalogue(arch: Arch, coverage: Coverage) -> Vec<Unit> {
    let products = products();
    let mut portable = variants!(Portable { product: &products, aligned: &[false, true] });
    let mut hopper: Vec<Hopper> = products.iter().flat_map(|&product| planned(product)).collect();
    let large = Problem::new(Pass::Forward, DType::BF16, 1, 4096, 4096, 4096);
    let fused = Request { swiglu: Some(true), ..Request::plain(large, Device::H100) }.plan();
    let others = of_other_experts(&products).into_iter();
    hopper.splice(..0, others.filter_map(|product| Hopper::of(product, &fused, &Device::H100)));
    hopper.splice(..0, quantizing(&products));
    for (product, tokens) in expanding(&products) {
        let problem = Problem::new(product.pass, DType::BF16, 128, 128 * tokens, 4096, 4096);
        let swiglu = (product.b_scales == Some(DType::E4M3)).then_some(true);
        let request =
            Request { expansion: product.expansion, swiglu, ..Request::plain(problem, Device::H100) };
        hopper.splice(..0, Hopper::of(product, &request.plan(), &Device::H100));
        portable.insert(0, Portable { product, aligned: true });
    }
    match arch {
        Arch::HOPPER => {
            [swiglu::catalogue(coverage), coverage.select(portable), coverage.select(hopper)].concat()
        }
        _ if arch.capability() >= 80 => [swiglu::catalogue(coverage), coverage.select(portable)].concat(),
        _ => Vec::new(),
    }
}
