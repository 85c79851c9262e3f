//! The FP8 recipes: on the CPU against FP64, and on a GPU against the CPU.

use fusewire_moe::*;
use fusewire_testkit::compare::FP8_LAYER_ERROR;

use crate::problem::{Problem, judge};

const RECIPES: [Recipe; 2] = [Recipe::Blockwise, Recipe::TiledWgrad];

/// The results of the default recipe, in the order of [`NAMES`](crate::problem::NAMES).
pub fn in_fp8(problem: &Problem) -> [HostTensor; 5] {
    by_recipe(problem, Recipe::default())
}

fn by_recipe(problem: &Problem, recipe: Recipe) -> [HostTensor; 5] {
    let Problem { ids, gates, top_k, experts, up, down, x, dy } = problem;
    let routing = reference::Routing::new(ids, gates, *top_k, *experts).unwrap();
    let step = reference::QuantizedStep::fp8(recipe, &routing, up, down, x, dy).unwrap();
    let dgates = HostTensor::from_slice(&Vec::from_iter(step.dgates.values()), 1, ids.len()).unwrap();
    [step.y, step.dx, dgates, step.dup, step.ddown]
}

/// Its first channel of `x` is so much smaller than the others that a tile's scale flushes it to zero.
fn with_a_faint_channel(mut problem: Problem) -> Problem {
    (0..problem.x.shape().rows).for_each(|token| problem.x.set(token, 0, problem.x.get(token, 0) * 1e-8));
    problem
}

fn loses_the_faint_channel(dup: &HostTensor) -> bool {
    (0..dup.shape().rows).all(|row| dup.get(row, 0) == 0.0)
}

#[test]
fn the_recipes_are_within_their_bound_of_fp64_and_differ_only_in_wgrad() {
    let problem = with_a_faint_channel(Problem::new(DType::BF16, 200, 2, 3, 144, 72));
    let (exact, [blockwise, tiled]) = (problem.exact(), RECIPES.map(|recipe| by_recipe(&problem, recipe)));
    judge(&blockwise, &exact, FP8_LAYER_ERROR, "Blockwise");
    judge(&tiled, &exact, FP8_LAYER_ERROR, "TiledWgrad");
    assert!(blockwise[..3] == tiled[..3]);
    assert_eq!([&blockwise[3], &tiled[3]].map(loses_the_faint_channel), [false, true]);
}

mod gpu {
    use fusewire_testkit::Placement;

    use super::*;
    use crate::problem::Buffers;
    use crate::widened;

    #[test]
    #[ignore = "needs a GPU"]
    fn each_recipe_is_its_reference_whether_or_not_its_casts_are_fused() {
        // 256 units fuse in both passes, and 192 only in the forward pass.
        for (inner, recipe) in [256, 192].into_iter().flat_map(|inner| RECIPES.map(|recipe| (inner, recipe)))
        {
            let problem = with_a_faint_channel(Problem::new(DType::BF16, 400, 2, 4, 256, inner));
            let mut buffers = Buffers::new(&problem, true, Placement::Dense);
            buffers.recipe = recipe;
            buffers.step(false).unwrap();
            let (results, wanted) = (buffers.results(), by_recipe(&problem, recipe));
            judge(
                &results,
                &wanted.each_ref().map(widened),
                FP8_LAYER_ERROR / 3.0,
                &format!("{recipe:?}, {inner}"),
            );
            assert_eq!(loses_the_faint_channel(&results[3]), recipe == Recipe::TiledWgrad);
        }
    }
}
