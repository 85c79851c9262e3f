use fusewire_grouped_gemm::*;
use fusewire_testkit::compare::{self, Judge, assert_refused};
use fusewire_testkit::*;
use rayon::prelude::*;

use crate::PASSES;
use crate::case::{Case, Format};
use crate::library::{Library, on_every_library};

on_every_library!(
    every_routing,
    few_rows_and_many,
    a_small_sm_budget_gives_each_block_many_tiles,
    a_deep_last_wave_is_cut_to_size,
    odd_shapes_and_placements,
    outputs_biases_gelu_and_accumulation,
    f16_in_every_pass,
    lists_and_groups_with_shapes_of_their_own,
    nan_stays_in_its_group,
    bad_offsets_are_clamped_and_flagged,
    a_graph_follows_the_routing,
    huge_tensors_are_right_to_the_last_row,
);

pub const BF16: [Format; 2] = [(DType::BF16, None); 2];
const EDGES: &[usize] = &[1, 63, 64, 65, 0, 127, 129, 300];

/// The block-scaled recipe: 1x128 tokens by 128x128 weights, and E5M2 for gradients.
pub fn fp8(pass: Pass) -> [Format; 2] {
    let first = if pass == Pass::Forward { DType::E4M3 } else { DType::E5M2 };
    let second = if pass == Pass::Wgrad { Scaling::Block1x128 } else { Scaling::Block128x128 };
    [(first, Some(Scaling::Block1x128)), (DType::E4M3, Some(second))]
}

/// Checks the cases that `make` gives for each pass: in BF16 and, on Fusewire's kernels, in FP8.
pub fn in_every_pass<I: IntoIterator<Item = Case>>(library: Library, make: impl Fn(Pass, [Format; 2]) -> I) {
    let cases = PASSES.into_iter().flat_map(|pass| [make(pass, BF16), make(pass, fp8(pass))]).flatten();
    let cases: Vec<Case> =
        cases.filter(|case| library == Library::Fusewire || case.formats == BF16).collect();
    cases.into_par_iter().for_each(|case| Case { library, ..case }.check());
}

fn takes_bias(library: Library, case: &Case) -> bool {
    match case.pass {
        Pass::Forward => library == Library::Fusewire,
        Pass::Dgrad => false,
        Pass::Wgrad => case.formats[0].1.is_none(),
    }
}

fn every_routing(library: Library) {
    in_every_pass(library, |pass, formats| {
        cases::routings().into_iter().map(move |(rows, sizes)| {
            let (n, k) = if sizes.len() > 100 { (16, 32) } else { (256, 144) };
            let case = Case {
                buffer: [rows - sizes.iter().sum::<usize>(), n, k],
                ..Case::new(pass, formats, &sizes, n, k)
            };
            Case { bias: pass == Pass::Wgrad && takes_bias(library, &case), ..case }
        })
    });
}

fn few_rows_and_many(library: Library) {
    let split = |groups: usize, rows: usize| {
        (0..groups)
            .map(|g| rows * (g + 1).pow(2) / groups.pow(2) - rows * g.pow(2) / groups.pow(2))
            .collect::<Vec<_>>()
    };
    in_every_pass(library, |pass, formats| {
        [(1, 127), (8, 15), (16, 10027)]
            .map(|(groups, rows)| Case::new(pass, formats, &split(groups, rows), 512, 128))
    });
}

/// So each epilogue meets the next tile's mainloop, which may be lower, higher or empty.
fn a_small_sm_budget_gives_each_block_many_tiles(library: Library) {
    in_every_pass(library, |pass, formats| {
        let sizes = [250, 0, 1, 130, 64, 190, 0, 700];
        let plain = Case { sm_budget: 14, ..Case::new(pass, formats, &sizes, 448, 400) };
        let mut cases = vec![Case { accumulate: true, ..plain.clone() }];
        if pass != Pass::Dgrad {
            cases.push(Case { output: DType::F32, accumulate: pass == Pass::Wgrad, ..plain.clone() });
        }
        cases.push(Case { bias: takes_bias(library, &plain), ..plain });
        cases
    });
}

/// The scheduler cuts only tiles of 32 k-blocks or more. The budget leaves three clusters.
fn a_deep_last_wave_is_cut_to_size(library: Library) {
    in_every_pass(library, |pass, formats| {
        let (sizes, n, k) = match pass {
            Pass::Forward => ([70, 530], 384, 4112),
            Pass::Dgrad => ([70, 530], 4112, 384),
            Pass::Wgrad => ([4200, 4100], 400, 384),
        };
        [Case { sm_budget: 14, ..Case::new(pass, formats, &sizes, n, k) }]
    });
}

#[test]
#[ignore = "needs a GPU"]
fn every_config_at_every_tile_height() {
    let device = Device::of(gpu().context()).unwrap();
    let sizes: Vec<usize> = (0..16).map(|i| 16 * i + 9).chain([256, 257, 700]).collect();
    in_every_pass(Library::Fusewire, |pass, formats| {
        let chosen = Config::choose(&Problem::new(pass, formats[0].0, 1, 1, 1, 1), &device);
        let overrides = [(64, 2, 7, 1), (128, 1, 2, 2), (192, 2, 3, 3), (256, 2, 4, 16)].map(|fields| {
            let mut config = chosen;
            (config.tile_rows, config.cluster, config.stages, config.band) = fields;
            config
        });
        let cases = overrides
            .into_iter()
            .chain([Config::PORTABLE])
            .map(|config| Case { config: Some(config), ..Case::new(pass, formats, &sizes, 336, 272) });
        cases.collect::<Vec<_>>()
    });
}

/// Small problems get low tiles by themselves, and the highest FP8 tiles hold their sums the other way round.
#[test]
#[ignore = "needs a GPU"]
fn every_epilogue_of_the_highest_fp8_tiles() {
    let device = Device::of(gpu().context()).unwrap();
    let config =
        Some(Config::choose(&Problem::new(Pass::Forward, DType::E4M3, 64, 1 << 16, 4096, 4096), &device));
    let case =
        |pass, formats| Case { config, ..Case::new(pass, formats, &[1, 65, 0, 129, 250, 300], 208, 272) };
    let (forward, wgrad) = (case(Pass::Forward, fp8(Pass::Forward)), case(Pass::Wgrad, fp8(Pass::Wgrad)));
    let cases = [
        Case { bias: true, ..forward.clone() },
        Case { bias: true, gelu: true, ..forward.clone() },
        Case { listed_tokens: true, listed_weights: true, ..forward },
        Case { output: DType::F32, accumulate: true, ..wgrad },
        case(Pass::Dgrad, [(DType::E5M2, Some(Scaling::PerTensor)), (DType::E4M3, Some(Scaling::PerTensor))]),
    ];
    cases.par_iter().for_each(Case::check);
}

/// K is long enough for the unrolled mainloop and its remainder, and the groups give tiles of every height.
#[test]
#[ignore = "needs a GPU"]
fn every_promotion_of_the_highest_fp8_tiles() {
    use Scaling::{Block1x128, Block128x128, PerTensor};
    let device = Device::of(gpu().context()).unwrap();
    let config = Plan::of(&Problem::new(Pass::Wgrad, DType::E4M3, 64, 1 << 16, 4096, 4096), &device).config();
    let case = |pass, scalings: [Scaling; 2], n, k| {
        let formats = scalings.map(|scaling| (DType::E4M3, Some(scaling)));
        Case { config, ..Case::new(pass, formats, &[1, 100, 0, 180, 450, 1200], n, k) }
    };
    let cases = [
        case(Pass::Forward, [Block1x128, Block128x128], 144, 1168),
        case(Pass::Forward, [Block128x128, PerTensor], 144, 1168),
        case(Pass::Forward, [Block128x128, Block1x128], 144, 656),
        case(Pass::Wgrad, [Block1x128; 2], 432, 144),
        case(Pass::Wgrad, [Block1x128, Block128x128], 432, 144),
        Case { nan_group: Some(3), ..case(Pass::Wgrad, [Block1x128; 2], 432, 144) },
    ];
    cases.par_iter().for_each(Case::check);
}

fn odd_shapes_and_placements(library: Library) {
    use Placement::{Dense, Shifted, Strided};
    let shapes = [
        (0, 16, [Dense; 2]),
        (16, 0, [Dense; 2]),
        (1, 1, [Dense; 2]),
        (43, 1025, [Dense; 2]),
        (712, 200, [Strided; 2]),
        (131, 67, [Strided; 2]),
        (136, 67, [Strided; 2]),
        (131, 72, [Strided; 2]),
        (128, 256, [Shifted, Dense]),
        (128, 256, [Dense, Shifted]),
    ];
    in_every_pass(library, |pass, formats| {
        shapes.map(|(n, k, placements)| Case { placements, ..Case::new(pass, formats, EDGES, n, k) })
    });
}

fn outputs_biases_gelu_and_accumulation(library: Library) {
    in_every_pass(library, |pass, formats| {
        let plain = Case { buffer: [9, 144, 80], ..Case::new(pass, formats, EDGES, 144, 80) };
        let biased = Case { bias: takes_bias(library, &plain), ..plain.clone() };
        let mut cases =
            vec![Case { output: DType::F32, ..plain.clone() }, Case { accumulate: true, ..plain }];
        cases.push(Case { output: DType::F32, accumulate: true, ..biased.clone() });
        if pass == Pass::Forward {
            cases.extend([
                Case { gelu: true, ..biased.clone() },
                Case { gelu: true, output: DType::F32, ..biased.clone() },
                biased,
            ]);
        }
        cases
    });
}

fn f16_in_every_pass(library: Library) {
    let case = |pass| Case { library, ..Case::new(pass, [(DType::F16, None); 2], EDGES, 272, 400) };
    let summed = Case { output: DType::F32, accumulate: true, ..case(Pass::Wgrad) };
    PASSES.map(case).par_iter().chain([&summed]).for_each(Case::check);
}

#[test]
#[ignore = "needs a GPU"]
fn the_other_fp8_scalings() {
    use Scaling::{Block1x128, Block128x128, PerTensor};
    let pairs = [[PerTensor; 2], [Block1x128; 2], [Block128x128, Block1x128], [PerTensor, Block128x128]];
    let formats = pairs.map(|[r, c]| [(DType::E4M3, Some(r)), (DType::E5M2, Some(c))]).into_iter();
    let cases: Vec<_> = formats
        .flat_map(|formats| {
            PASSES.map(|pass| Case { output: DType::F16, ..Case::new(pass, formats, EDGES, 272, 400) })
        })
        .collect();
    cases.par_iter().for_each(Case::check);
}

fn lists_and_groups_with_shapes_of_their_own(library: Library) {
    in_every_pass(library, |pass, formats| {
        let case = Case { placements: [Placement::Strided; 2], ..Case::new(pass, formats, EDGES, 144, 272) };
        let own = Case {
            listed_tokens: true,
            listed_weights: true,
            bias: takes_bias(library, &case),
            ..case.clone()
        };
        let shapes =
            vec![[5, 16, 400], [0, 32, 32], [300, 144, 0], [129, 0, 8], [70, 136, 72], [257, 8, 264]];
        [
            Case { listed_weights: true, ..case.clone() },
            Case { listed_tokens: true, ..case },
            Case { groups: shapes, ..own.clone() },
            Case {
                groups: vec![[33, 7, 129], [2, 144, 5]],
                placements: [Placement::Shifted; 2],
                gelu: pass == Pass::Forward,
                ..own
            },
        ]
    });
}

fn nan_stays_in_its_group(library: Library) {
    in_every_pass(library, |pass, formats| {
        [1, 2].map(|group| Case {
            nan_group: Some(group),
            ..Case::new(pass, formats, &[70, 30, 130, 65], 144, 208)
        })
    });
}

fn bad_offsets_are_clamped_and_flagged(library: Library) {
    in_every_pass(library, |pass, formats| {
        cases::bad_offsets().into_iter().map(move |(offsets, sizes)| {
            let buffer = [cases::BAD_OFFSET_ROWS - sizes.iter().sum::<usize>(), 64, 64];
            Case { bad_offsets: Some(offsets), buffer, ..Case::new(pass, formats, &sizes, 64, 64) }
        })
    });
}

fn a_graph_follows_the_routing(library: Library) {
    let stream = gpu();
    let [x, weights] =
        [(256, 64), (2 * 96, 64)].map(|(rows, cols)| device_normal(&stream, rows, cols).unwrap());
    let [mut replayed, mut direct] =
        [(); 2].map(|()| Guarded::poisoned(&stream, Shape::new(DType::BF16, 256, 96), Placement::Dense));
    let mut groups = Groups::from_sizes(&stream, &[128, 128]).unwrap();
    let mut workspace = library.workspace(&stream, 2);
    let mut run = |groups: &Groups, out: &mut Guarded| {
        workspace
            .select(GroupedGemm::forward(x.view(), weights.view()))
            .groups(groups)
            .run(&stream, out.view_mut())
    };
    run(&groups, &mut direct).unwrap();
    let (graph, before) = (capture(&stream, || run(&groups, &mut replayed)).unwrap(), direct.download());

    groups.set_sizes(&stream, &[0, 256]).unwrap();
    graph.launch().unwrap();
    run(&groups, &mut direct).unwrap();
    compare::identical(&replayed.download(), &direct.download()).in_case("replay");
    assert_ne!(direct.download(), before);
}

fn huge_tensors_are_right_to_the_last_row(library: Library) {
    let (stream, (rows, cols)) = (gpu(), cases::HUGE);
    let [x, weights] = [rows, 2 * cols].map(|rows| device_normal(&stream, rows, cols).unwrap());
    let groups = Groups::from_sizes(&stream, &[rows - 70, 70]).unwrap();
    let (last, corner) = (rows - 70..rows, 2 * cols - 8..2 * cols);
    let block = |tensor, rows, cols| download_block(&stream, tensor, rows, cols).unwrap();
    let check = |got: HostTensor, product: reference::Product| {
        for (index, got) in got.values().enumerate() {
            let (row, col) = (index / 8, index % 8);
            compare::sum_within_bound(
                got,
                DType::BF16,
                product.get(row, col),
                product.magnitude(row, col),
                product.depth(),
                0.0,
            )
            .in_case(index);
        }
    };
    let (mut y, mut dw) = (
        DeviceTensor::zeros(&stream, x.shape()).unwrap(),
        DeviceTensor::zeros(&stream, weights.shape()).unwrap(),
    );
    let mut workspace = library.workspace(&stream, 2);
    let mut run =
        |gemm: GroupedGemm, out: TensorMut| workspace.select(gemm).groups(&groups).run(&stream, out).unwrap();
    run(GroupedGemm::forward(x.view(), weights.view()), y.view_mut());
    run(GroupedGemm::wgrad(y.view(), x.view()), dw.view_mut());
    let [x_end, y_end] = [&x, &y].map(|tensor| block(tensor, last.clone(), cols - 8..cols));
    check(
        block(&dw, corner.clone(), cols - 8..cols),
        reference::Product::new(Pass::Wgrad, &y_end, &x_end).unwrap(),
    );
    check(
        y_end,
        reference::Product::new(Pass::Forward, &block(&x, last, 0..cols), &block(&weights, corner, 0..cols))
            .unwrap(),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn bad_input_is_refused_with_the_output_untouched() {
    let stream = gpu();
    let tensor = |dtype, rows, cols| DeviceTensor::zeros(&stream, Shape::new(dtype, rows, cols)).unwrap();
    let (x, w, half, mut bias) = (
        tensor(DType::BF16, 10, 32),
        tensor(DType::BF16, 32, 32),
        tensor(DType::F16, 32, 32),
        tensor(DType::F32, 2, 17),
    );
    let quantized = |rows, scaling, grouping, directions| {
        Quantized::zeros(
            &stream,
            Layout::grouped(Shape::new(DType::E4M3, rows, 32), scaling, grouping).unwrap(),
            directions,
        )
        .unwrap()
    };
    let x8 = quantized(10, Scaling::Block128x128, Grouping::Routed(2), Direction::BOTH);
    let w8 = |scaling, grouping| quantized(32, scaling, grouping, &[Direction::Columnwise]);
    let (groups, three) =
        (Groups::from_sizes(&stream, &[4, 6]).unwrap(), Groups::from_sizes(&stream, &[1; 3]).unwrap());
    let mut out = Guarded::poisoned(&stream, Shape::new(DType::BF16, 10, 16), Placement::Dense);
    let mut refuse =
        |gemm: GroupedGemm, argument, rule| assert_refused(gemm.run(&stream, out.view_mut()), argument, rule);
    let forward = || GroupedGemm::forward(x.view(), w.view());
    let mut no_band = Config::PORTABLE;
    no_band.band = 0;

    refuse(forward(), "groups", Rule::Value);
    refuse(forward().groups(&three), "weights", Rule::Shape);
    refuse(GroupedGemm::forward(w.view(), w.view()).groups(&groups), "out", Rule::Shape);
    refuse(GroupedGemm::forward(x.view(), half.view()).groups(&groups), "weights", Rule::DType);
    refuse(forward().groups(&groups).bias(bias.view()), "bias", Rule::Shape);
    refuse(forward().groups(&groups).dbias(bias.view_mut()), "dbias", Rule::Value);
    refuse(forward().groups(&groups).gelu(bias.view_mut()), "saved", Rule::DType);
    refuse(forward().groups(&groups).config(no_band), "config", Rule::Value);
    refuse(forward().groups(&groups).sm_budget(1), "sm_budget", Rule::Value);
    refuse(GroupedGemm::forward(x8.view(), w.view()).groups(&groups), "weights", Rule::DType);
    for (scaling, grouping, argument, rule) in [
        (Scaling::Block128x128, Grouping::Stacked(2), "x", Rule::Value),
        (Scaling::Block1x128, Grouping::Whole, "weights", Rule::Shape),
        (Scaling::Mxfp8, Grouping::Stacked(2), "weights", Rule::Value),
        (Scaling::Block1x128, Grouping::Stacked(2), "weights", Rule::Value),
    ] {
        refuse(GroupedGemm::forward(x8.view(), w8(scaling, grouping).view()).groups(&groups), argument, rule);
    }
    assert_eq!(out.download(), poison(Shape::new(DType::BF16, 10, 16)));
}
