//! The layer on the CPU, in FP64. It needs no CUDA, and is the specification of the kernels.

mod exchange;
mod expert;
mod matrix;
mod quantized;
mod step;

pub use exchange::Exchange;
pub use expert::{ChoiceGradients, Expert};
use fusewire_core::{HostTensor, Result, Shape, Shaped, ensure};
pub use quantized::QuantizedStep;
pub use step::{Step, Wanted, forward};

pub use crate::router::TokenRouter;
use crate::{ExpertId, ExpertsBase, checks, routing};

/// [`Experts`](crate::Experts) on the CPU, with the same options. The weights are stacks, of any type.
pub type Experts<'a> = ExpertsBase<&'a HostTensor, &'a HostTensor>;

/// What a [`Routing`](crate::Routing) holds after its update.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Routing {
    /// The choices of each token.
    pub top_k: usize,
    /// The rows of each expert.
    pub sizes: Vec<usize>,
    /// The row of each choice, or -1.
    pub choice_rows: Vec<i32>,
    /// The token of each row, or -1.
    pub row_tokens: Vec<i32>,
    /// The gate of each row, or 0.
    pub row_gates: Vec<f32>,
    /// Whether an id was neither an expert's nor -1.
    pub fault: bool,
}

impl Routing {
    /// Sorts `ids` and `gates`, which are `[tokens, top_k]`.
    pub fn new(ids: &[i32], gates: &[f32], top_k: usize, experts: usize) -> Result<Self> {
        let pairs = routing::check(ids.len().checked_div(top_k).unwrap_or(0), top_k, experts)?;
        for (name, len) in [("ids", ids.len()), ("gates", gates.len())] {
            ensure!(len == pairs, Shape, name, "has {len} elements, but whole tokens have {pairs}");
        }
        let is_expert = |id: i32| (0..experts as i32).contains(&id);
        let mut order: Vec<usize> = (0..pairs).filter(|&pair| is_expert(ids[pair])).collect();
        order.sort_by_key(|&pair| ids[pair]);

        let (mut sizes, mut rows) = (vec![0; experts], vec![-1; pairs]);
        let (mut row_tokens, mut row_gates) = (rows.clone(), vec![0.0; pairs]);
        for (row, pair) in order.into_iter().enumerate() {
            sizes[ids[pair] as usize] += 1;
            (rows[pair], row_tokens[row], row_gates[row]) = (row as i32, (pair / top_k) as i32, gates[pair]);
        }
        let fault = ids.iter().any(|&id| id != -1 && !is_expert(id));
        Ok(Self { top_k, sizes, choice_rows: rows, row_tokens, row_gates, fault })
    }

    /// As [`Routing::update_from`](crate::Routing::update_from): `gates` is `[tokens, top_k]`.
    pub fn from_router<I: ExpertId>(ids: &[I], gates: &HostTensor, experts: usize) -> Result<Self> {
        let Shape { rows: tokens, cols: top_k, .. } = gates.shape();
        checks::gates("gates", gates.shape(), tokens, top_k)?;
        checks::choices("ids", ids.len(), tokens, top_k)?;
        // An id that does not fit is no expert's, and neither is the largest that does.
        let ids: Vec<i32> = ids.iter().map(|&id| i32::try_from(id.into()).unwrap_or(i32::MAX)).collect();
        Self::new(&ids, &Vec::from_iter(gates.values()), top_k, experts)
    }

    /// [`dispatch`](crate::dispatch).
    pub fn dispatch(&self, x: &HostTensor, out: &mut HostTensor) -> Result<()> {
        checks::dispatch(x.shape(), out.shape(), self.tokens(), self.top_k)?;
        for (token, row) in
            (0..self.tokens()).flat_map(|token| self.rows_of(token).map(move |row| (token, row)))
        {
            out.row_bytes_mut(row..row + 1).copy_from_slice(x.row_bytes(token..token + 1));
        }
        Ok(())
    }

    /// [`Combine`](crate::Combine), bit for bit.
    pub fn combine(&self, y: &HostTensor, gated: bool) -> Result<HostTensor> {
        let gate = |row: usize| if gated { self.row_gates[row] } else { 1.0 };
        Ok(HostTensor::from_fn(checks::rows(y.shape(), self.tokens(), self.top_k)?, |token, col| {
            self.rows_of(token).fold(0.0, |sum: f32, row| gate(row).mul_add(y.get(row, col), sum))
        }))
    }

    fn tokens(&self) -> usize {
        self.choice_rows.len() / self.top_k
    }

    fn rows_of(&self, token: usize) -> impl Iterator<Item = usize> {
        self.choice_rows[token * self.top_k..][..self.top_k]
            .iter()
            .filter_map(|&row| usize::try_from(row).ok())
    }
}
