//! The layer against PyTorch's autograd, which ran in BF16.

use fusewire_moe::{HostTensor, Shaped};
use fusewire_testkit::Fixture;
use fusewire_testkit::compare::LAYER_ERROR;

use crate::problem::{NAMES, Problem, judge};

/// The problem, and PyTorch's results with `dgates` as one row.
fn fixture() -> (Problem, [HostTensor; 5]) {
    let fixture = Fixture::autograd();
    let [ids, gates, x, dy, up, down] =
        ["ids", "gates", "x", "dy", "up", "down"].map(|name| fixture.tensor(name));
    let (top_k, experts) = (ids.shape().cols, down.shape().rows / x.shape().cols);
    let (ids, gates) = (ids.values().map(|id| id as i32).collect(), gates.values().collect());
    let mut results = NAMES.map(|name| fixture.tensor(name));
    results[2] =
        HostTensor::from_bytes(results[2].shape().transposed(), results[2].bytes().to_vec()).unwrap();
    (Problem { top_k, experts, ids, gates, x, dy, up, down }, results)
}

#[test]
fn the_reference_agrees_with_pytorch() {
    let (problem, theirs) = fixture();
    judge(&theirs, &problem.exact(), LAYER_ERROR, "PyTorch");
}

mod gpu {
    use fusewire_testkit::Placement;

    use super::*;
    use crate::problem::Buffers;

    #[test]
    #[ignore = "needs a GPU"]
    fn the_layer_agrees_with_pytorch() {
        let (problem, theirs) = fixture();
        let mut buffers = Buffers::new(&problem, false, Placement::Dense);
        buffers.step(false).unwrap();
        judge(&buffers.results(), &theirs.each_ref().map(crate::widened), LAYER_ERROR, "against PyTorch");
    }
}
