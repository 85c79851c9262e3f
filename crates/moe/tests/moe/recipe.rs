//! The FP8 layer as a chain of the families' CPU references, with every rounding that the GPU makes.

use fusewire_grouped_gemm::Pass;
use fusewire_grouped_gemm::reference::{Product, gather, swiglu, swiglu_backward};
use fusewire_moe::*;
use fusewire_testkit::compare::FP8_LAYER_ERROR;
use fusewire_testkit::{poison, poisoned_quantized};
use fusewire_transpose::reference::{Quantize, dequantize};

use crate::problem::{Problem, judge};

fn through_fp8(x: &HostTensor, scaling: Scaling, direction: Direction) -> HostTensor {
    let layout = Layout::new(Shape { dtype: DType::E4M3, ..x.shape() }, scaling).unwrap();
    let mut codes = poisoned_quantized(layout, &[direction]);
    Quantize::new(x, DType::BF16).propagate_infinity(true).run(&mut codes).unwrap();
    dequantize(&codes, direction, None, DType::F32).unwrap()
}

fn product(pass: Pass, first: &HostTensor, second: &HostTensor) -> HostTensor {
    let (scaling, direction) = match pass {
        Pass::Wgrad => (Scaling::Block1x128, Direction::Columnwise),
        _ => (Scaling::Block128x128, Direction::Rowwise),
    };
    let (first, second) =
        (through_fp8(first, Scaling::Block1x128, direction), through_fp8(second, scaling, direction));
    Product::new(pass, &first, &second).unwrap().rounded(DType::BF16)
}

/// The results, in the order of [`NAMES`](crate::problem::NAMES).
pub fn in_fp8(problem: &Problem) -> [HostTensor; 5] {
    let routing =
        reference::Routing::new(&problem.ids, &problem.gates, problem.top_k, problem.experts).unwrap();
    let of_rows = poison(Shape { rows: problem.ids.len(), ..problem.x.shape() });
    let [mut y, mut dx, mut dup, mut ddown] =
        [&of_rows, &of_rows, &problem.up, &problem.down].map(Clone::clone);
    let mut dgates: Vec<f32> = Vec::new();
    for (expert, &size) in routing.sizes.iter().enumerate() {
        let rows = dgates.len()..dgates.len() + size;
        let [x, dy] =
            [&problem.x, &problem.dy].map(|tokens| gather(tokens, &routing.row_tokens[rows.clone()]));
        let [of_up, of_down] = [&dup, &ddown]
            .map(|stack| stack.shape().rows / problem.experts)
            .map(|each| expert * each..(expert + 1) * each);
        let (up, down, gates) = (
            problem.up.rows(of_up.clone()),
            problem.down.rows(of_down.clone()),
            Some(&routing.row_gates[rows.clone()]),
        );

        let saved = product(Pass::Forward, &x, &up);
        let units = swiglu(&saved, gates).unwrap();
        let (dsaved, parts) = swiglu_backward(&saved, &product(Pass::Dgrad, &dy, &down), gates).unwrap();
        dgates.extend((0..size).map(|row| parts.rows(row..row + 1).values().sum::<f32>()));
        y.row_bytes_mut(rows.clone()).copy_from_slice(product(Pass::Forward, &units, &down).bytes());
        dx.row_bytes_mut(rows).copy_from_slice(product(Pass::Dgrad, &dsaved, &up).bytes());
        dup.row_bytes_mut(of_up).copy_from_slice(product(Pass::Wgrad, &dsaved, &x).bytes());
        ddown.row_bytes_mut(of_down).copy_from_slice(product(Pass::Wgrad, &dy, &units).bytes());
    }
    let dgates: Vec<f32> =
        routing.choice_rows.iter().map(|&row| usize::try_from(row).map_or(0.0, |row| dgates[row])).collect();
    let [y, dx] = [y, dx].map(|rows| routing.combine(&rows, false).unwrap());
    [y, dx, HostTensor::from_slice(&dgates, 1, dgates.len()).unwrap(), dup, ddown]
}

#[test]
fn the_recipe_is_within_its_bound_of_fp64() {
    let problem = Problem::new(DType::BF16, 200, 2, 3, 144, 72);
    judge(&in_fp8(&problem), &problem.exact(), FP8_LAYER_ERROR, "the recipe");
}
