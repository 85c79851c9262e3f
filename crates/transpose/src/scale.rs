//! The options of a cast that decide its scales, and the passes that they call for.

use fusewire_core::kernel::{Call, Clear};
use fusewire_core::reference::ScaleRule;
use fusewire_core::{Buffer, BufferMut, DType, Result, Scaling, ensure};

use crate::config::{Config, Params};

#[derive(Debug, Default)]
pub(crate) enum ScaleSource<'a> {
    #[default]
    One,
    Given(Buffer<'a, f32>),
    FromAmax(Buffer<'a, f32>),
    Current(BufferMut<'a, f32>),
}

#[derive(Debug, Default)]
pub(crate) struct ScaleOptions<'a> {
    pub source: ScaleSource<'a>,
    pub amax: Option<BufferMut<'a, f32>>,
    pub reset_amax: bool,
    pub epsilon: f32,
    pub power_of_two: Option<bool>,
    pub propagate_infinity: bool,
    pub noop: Option<Buffer<'a, f32>>,
}

/// The rule that `scaling` follows. Block scales are powers of two unless the caller says otherwise.
pub(crate) fn rule(scaling: Scaling, epsilon: f32, power_of_two: Option<bool>) -> Result<ScaleRule> {
    ensure!(!scaling.is_nvfp4(), Value, "out", "is {scaling:?}, which the fusewire-hadamard crate writes");
    if scaling.is_mxfp8() {
        ensure!(epsilon == 0.0, Value, "epsilon", "is {epsilon}, but MXFP8 has no such floor");
        ensure!(power_of_two != Some(false), Value, "power_of_two", "is false, but MXFP8 scales always are");
    }
    ScaleRule::new(epsilon, power_of_two.unwrap_or(scaling != Scaling::PerTensor))
}

impl<'a> ScaleOptions<'a> {
    /// Binds these options to `params`, then launches the cast with whatever must run before it.
    ///
    /// # Safety
    /// The rest of `params` must be bound to `call`, and suit `config` and `blocks`.
    pub unsafe fn launch(
        self,
        call: &mut Call<'a>,
        config: Config,
        blocks: u64,
        mut params: Params,
    ) -> Result<()> {
        self.check(&config)?;
        let count = params.tiling.groups.count as usize;
        let is_current = matches!(self.source, ScaleSource::Current(_));
        params.rule = rule(config.scaling, self.epsilon, self.power_of_two)?
            .propagate_infinity(self.propagate_infinity);
        params.noop = self.noop.map_or(Ok(0), |flag| call.read_buffer("noop", flag, 1))?;
        params.amax = self.amax.map_or(Ok(0), |amax| call.write_buffer("amax", amax, count))?;
        params.scale_is_amax =
            matches!(self.source, ScaleSource::FromAmax(_) | ScaleSource::Current(_)).into();
        params.scale = match self.source {
            ScaleSource::One => 0,
            ScaleSource::Given(scale) => call.read_buffer("scale", scale, count)?,
            ScaleSource::FromAmax(amax) => call.read_buffer("amax", amax, count)?,
            ScaleSource::Current(amax) => call.write_buffer("amax", amax, count)?,
        };
        if config.output.bits() > 8 && !config.columnwise {
            params.scale = 0;
        }

        let cast = call.load(config)?;
        let measure = is_current.then(|| call.load(config.amax_pass())).transpose()?;
        let clear = (is_current || self.reset_amax).then(|| call.load(Clear)).transpose()?;
        // SAFETY: scales and amaxes have an entry for each group, and the caller vouches for the rest.
        unsafe {
            if let Some(clear) = clear {
                call.clear(
                    clear,
                    [if is_current { params.scale } else { params.amax }, 0],
                    count,
                    params.noop,
                )?;
            }
            if let Some(measure) = measure {
                call.launch(
                    measure,
                    blocks,
                    &Params { amax: params.scale, scale: 0, scale_is_amax: 0, ..params },
                )?;
            }
            call.launch(cast, blocks, &params)
        }
    }

    fn check(&self, config: &Config) -> Result<()> {
        let (scaling, output) = (config.scaling, config.output);
        if scaling != Scaling::PerTensor {
            ensure!(
                matches!(self.source, ScaleSource::One),
                Value,
                "scale",
                "is set, but {scaling:?} finds its own"
            );
            ensure!(
                self.amax.is_none(),
                Value,
                "amax",
                "is set, but {scaling:?} has no amax for the whole tensor"
            );
        }
        if let ScaleSource::FromAmax(_) | ScaleSource::Current(_) = self.source {
            ensure!(
                DType::FP8.contains(&output),
                DType,
                "out",
                "is {output}, but a scale from an amax needs FP8"
            );
        } else if scaling == Scaling::PerTensor && DType::FP8.contains(&output) {
            ensure!(
                !self.propagate_infinity,
                Value,
                "propagate_infinity",
                "is on, but values saturate under a scale that is given; ask for the amax, which shows an overflow"
            );
        }
        let is_current = matches!(self.source, ScaleSource::Current(_));
        ensure!(
            !is_current || self.amax.is_none(),
            Value,
            "amax",
            "is set twice: current scaling writes it too"
        );
        let writes = config.rowwise || config.columnwise || config.dbias || self.amax.is_some();
        ensure!(writes, Value, "out", "has neither direction, and no amax or dbias is asked for");
        Ok(())
    }
}
