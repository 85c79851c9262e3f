//! The NVFP4 cast, and the amax pass that comes before it.

mod amax;
mod config;

pub use amax::Amax;
use bytemuck::Zeroable;
pub(crate) use config::catalogue;
use config::{Config, Params};
use fusewire_core::cudarc::driver::CudaStream;
use fusewire_core::kernel::{Call, Tiling};
use fusewire_core::{
    Buffer, DType, Direction, Groups, Layout, Quantized, Result, Shape, Shaped, Tensor, TensorMut, ensure,
};

/// Casts F32, F16 or BF16 data to NVFP4, in the directions that the output has.
///
/// Each group and direction has an amax, which the output keeps. Unless it is [given](Self::given_amax), a first
/// pass over the input finds it; an empty group's is 0. Nothing of the input's size is written but the output.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Nvfp4Cast<'a> {
    x: Tensor<'a>,
    groups: Option<&'a Groups>,
    signs: Option<u16>,
    square: bool,
    seed: Option<Buffer<'a, u64>>,
    amax: [Option<Buffer<'a, f32>>; 2],
    noop: Option<Buffer<'a, f32>>,
}

impl<'a> Nvfp4Cast<'a> {
    /// A cast of `x` in blocks of 1x16, rounded to nearest.
    pub fn new(x: Tensor<'a>) -> Self {
        Self { x, groups: None, signs: None, square: false, seed: None, amax: [None; 2], noop: None }
    }

    /// The routing of a [`Routed`](fusewire_core::Grouping::Routed) output.
    pub fn groups(self, groups: &'a Groups) -> Self {
        Self { groups: Some(groups), ..self }
    }

    /// Passes the columns through [`Rht`](crate::Rht) with these signs before their cast, group by group. Rowwise
    /// data is never transformed.
    pub fn rht(self, signs: u16) -> Self {
        Self { signs: Some(signs), ..self }
    }

    /// Takes each scale from a block of 16x16, so that both directions have the same values. It is for weights, and
    /// does not go with [`rht`](Self::rht).
    pub fn square_blocks(self) -> Self {
        Self { square: true, ..self }
    }

    /// Rounds stochastically. `state` holds a seed and an offset, and every pair of them gives independent results.
    pub fn stochastic(self, state: impl Into<Buffer<'a, u64>>) -> Self {
        Self { seed: Some(state.into()), ..self }
    }

    /// Takes the amaxes of one direction, one for each group, from [`Amax`] or a reduction over ranks.
    pub fn given_amax(mut self, direction: Direction, amax: impl Into<Buffer<'a, f32>>) -> Self {
        self.amax[direction as usize] = Some(amax.into());
        self
    }

    /// Writes nothing at all if `noop` holds exactly 1.0 when the cast runs.
    pub fn skip_if(self, noop: impl Into<Buffer<'a, f32>>) -> Self {
        Self { noop: Some(noop.into()), ..self }
    }

    /// Enqueues the cast.
    pub fn run(self, stream: &CudaStream, out: Quantized<TensorMut<'_>>) -> Result<()> {
        let layout = out.layout();
        let directions =
            [Direction::Rowwise, Direction::Columnwise].map(|direction| out.part(direction).is_some());
        check(self.x.shape(), &layout, self.signs.is_some(), self.square)?;
        ensure!(directions.contains(&true), Value, "out", "has neither direction");

        let mut call = Call::new(stream)?;
        let mut params = Params {
            tiling: Tiling::of_layout(&mut call, &layout, self.groups)?,
            x: call.read("x", self.x)?,
            out: call.write_quantized("out", out)?,
            seed: self.seed.map_or(Ok(0), |state| call.read_buffer("state", state, 2))?,
            noop: self.noop.map_or(Ok(0), |flag| call.read_buffer("noop", flag, 1))?,
            signs: self.signs.unwrap_or(0).into(),
            ..Params::zeroed()
        };
        for (side, given) in self.amax.into_iter().enumerate() {
            params.amax[side] = given.map_or(Ok(params.out.sides[side].amax), |amax| {
                call.read_buffer("amax", amax, layout.group_count())
            })?;
        }
        let config = Config {
            directions,
            rht: self.signs.is_some(),
            square: self.square,
            stochastic: self.seed.is_some(),
            scaling: layout.scaling(),
            ..Config::new(self.x.shape().dtype, &params.tiling, &params.x)
        };
        let (cast, missing) =
            (call.load(config)?, [0, 1].map(|side| directions[side] && self.amax[side].is_none()));
        // SAFETY: `x` has the extents of the layout, which the output, the tiling and the amaxes follow.
        unsafe {
            if missing.contains(&true) {
                amax::launch(&call, config.amax_pass(missing), &params)?;
            }
            call.launch(
                cast,
                params.tiling.blocks(call.device()).max(layout.group_count().min(1) as u64),
                &params,
            )
        }
    }
}

pub(crate) fn check(x: Shape, out: &Layout, rht: bool, square: bool) -> Result<()> {
    x.must_hold("x", DType::WIDE)?;
    ensure!(
        !(rht && square),
        Value,
        "square_blocks",
        "keeps both directions alike, so it does not go with an RHT"
    );
    out.shape().must_be("out", Shape { dtype: DType::E2M1, ..x })
}
