//! Products whose B is narrower than the tensor cores' 16 bits, and is expanded on its way to them. The device twin is
//! `expansion.cuh`.

use fusewire_core::kernel::TensorMap;
use fusewire_core::{DType, Device, Direction, Result, Scaling, Shape, Shaped, WeightFormat, ensure};

use crate::config::{BLOCK_N, BOX, Backend, Config, Pass, Problem};
use crate::operand::{Described, Operand};

/// What B is expanded from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Fp8,
    Mxfp8,
    Mxfp4,
    Nvfp4,
}

impl Format {
    fn of(operand: &Operand<'_>) -> Option<Self> {
        let of_cast = |scaling: Scaling| match scaling {
            _ if scaling.is_nvfp4() => Self::Nvfp4,
            _ if scaling.is_mxfp8() => Self::Mxfp8,
            _ => Self::Fp8,
        };
        let stored = operand.stored().first().map(|weights| match weights.format() {
            WeightFormat::Mxfp4 => Self::Mxfp4,
            WeightFormat::Nvfp4 => Self::Nvfp4,
            _ => Self::Fp8,
        });
        stored.or(operand.layout().map(|layout| of_cast(layout.scaling())))
    }
}

/// How B is expanded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Expansion {
    pub format: Format,
    pub pass: Pass,
    /// Whether B's rows are its lines, as in a forward pass.
    pub along_rows: bool,
    /// The part that is read. Under 16-bit tokens it is the rowwise one in every pass.
    pub direction: Direction,
}

impl Expansion {
    /// There is one where 16-bit tokens meet quantized weights, or where A is MXFP8 or NVFP4.
    pub fn of(pass: Pass, transposed: bool, a: &Operand<'_>, b: &Operand<'_>) -> Option<Self> {
        let along_rows = pass != Pass::Wgrad && (pass == Pass::Forward) != transposed;
        let direction = match Format::of(a) {
            None if pass != Pass::Wgrad => Direction::Rowwise,
            Some(Format::Mxfp8 | Format::Nvfp4) if along_rows => Direction::Rowwise,
            Some(Format::Mxfp8 | Format::Nvfp4) => Direction::Columnwise,
            _ => return None,
        };
        Format::of(b).map(|format| Self { format, pass, along_rows, direction })
    }

    /// Its value of `Expansion` in `operand.cuh`.
    pub fn name(self) -> String {
        let part = if self.direction == Direction::Columnwise { "Columnwise" } else { "" };
        format!("Expansion::{:?}{part}", self.format)
    }

    /// Checks the types of the inputs, whose names are `names`, and of the output.
    pub fn check(
        self,
        [(a_name, a), (b_name, b)]: [(&'static str, &Operand<'_>); 2],
        out: Shape,
        groups: usize,
    ) -> Result<()> {
        let (a_shape, b_shape, format) = (a.shape(0), b.shape(0), self.format);
        b_shape.must_hold(b_name, &[DType::E4M3, DType::E5M2, DType::E2M1])?;
        ensure!(Format::of(b) == Some(format), DType, b_name, "must be {format:?}, like the first weights");
        if let Some(own) = Format::of(a) {
            ensure!(own == format, DType, b_name, "is {format:?}, but {a_name} is {own:?}: they must agree");
            ensure!(a.listed().is_none(), Value, a_name, "is a list, but {own:?} tokens must be one buffer");
            let has_part = self.direction == Direction::Rowwise || b.stored().is_empty();
            ensure!(has_part, Value, b_name, "is StoredWeights, which dgrad reads only under a 16-bit dy");
            return out.must_hold("out", DType::WIDE);
        }
        a_shape.must_hold(a_name, &[DType::BF16, DType::F16])?;
        out.must_hold("out", &[a_shape.dtype, DType::F32])?;

        let groups = if b.listed().is_some() { 1 } else { groups };
        for weights in b.stored().iter().filter(|_| format == Format::Nvfp4 && !self.along_rows) {
            let (shape, matrices) = (weights.codes().shape(), weights.matrices());
            ensure!(
                matrices <= groups || (shape.rows / matrices).is_multiple_of(TensorMap::BOX_ROWS),
                Shape,
                b_name,
                "is {shape} in {matrices} matrices, but dgrad through NVFP4 needs halves of a multiple of 64 rows"
            );
        }
        Ok(())
    }

    /// Whether the lines of B lie along memory. Columnwise NVFP4 is stored transposed.
    pub fn is_k_major(self) -> bool {
        self.along_rows || (self.format, self.direction) == (Format::Nvfp4, Direction::Columnwise)
    }

    /// `A_BOX_ROWS` in `hopper/load_tma.cuh`, for tokens in one buffer.
    pub fn a_box_rows(self, config: Config) -> usize {
        if config.tile_rows == TensorMap::BOX_ROWS && self.pass != Pass::Wgrad {
            16
        } else {
            TensorMap::BOX_ROWS
        }
    }

    /// `CODE_K` and `K_BOXES` in `hopper/tile.cuh`: the boxes of A that go with a stage of codes, and with a k-block.
    fn depths(self, tile_rows: usize) -> (usize, usize) {
        let of_codes =
            if self.is_k_major() && matches!(self.format, Format::Mxfp4 | Format::Nvfp4) { 4 } else { 2 };
        match tile_rows {
            _ if self.pass == Pass::Wgrad => (of_codes, 1),
            ..=64 => (of_codes, of_codes),
            65..=128 => (of_codes, 2),
            _ => (of_codes, 1),
        }
    }

    /// `SharedStorage`, and the barriers of the codes. Those take a page of 1024 bytes, and the other small parts two.
    fn bytes_before_codes(self, config: Config, epilogue_stages: usize) -> usize {
        let Config { tile_rows, stages, .. } = config;
        (stages * self.depths(tile_rows).1 * tile_rows / TensorMap::BOX_ROWS + 2 * epilogue_stages) * BOX
            + 3 * 1024
    }

    /// The codes reach at least as far ahead as the tokens, and take up to four stages if there is room.
    fn code_stages(self, config: Config, epilogue_stages: usize) -> usize {
        let (of_codes, k_boxes) = self.depths(config.tile_rows);
        let room = Device::H100.shared_bytes.saturating_sub(self.bytes_before_codes(config, epilogue_stages));
        ((config.stages - 1).div_ceil(of_codes / k_boxes) + 1).max((room / (2 * BOX)).min(4))
    }

    pub fn shared_bytes(self, config: Config, epilogue_stages: usize) -> usize {
        self.bytes_before_codes(config, epilogue_stages) + self.code_stages(config, epilogue_stages) * 2 * BOX
    }

    pub fn epilogue_stages(self, config: Config, device: &Device) -> Option<usize> {
        [2, 1].into_iter().find(|&boxes| self.shared_bytes(config, boxes) <= device.shared_bytes)
    }

    /// Like [`Config::choose`].
    pub fn config(self, problem: &Problem, device: &Device) -> Config {
        let config = Config::choose(problem, device);
        if config.backend != Backend::Hopper {
            return config;
        }
        // The codes are a small load, so an idle block in the last cluster costs more than sharing the tokens saves.
        let col_tiles = problem.typical_product().1.div_ceil(BLOCK_N);
        let config =
            if col_tiles % 2 == 1 && col_tiles < 32 { Config { cluster: 1, ..config } } else { config };
        // Two stages of codes cannot hide the latency of memory.
        let fits = |config: &Config| {
            self.epilogue_stages(*config, device) == Some(2) && self.code_stages(*config, 2) > 2
        };
        (2..=12)
            .rev()
            .map(|stages| Config { stages, ..config })
            .find(fits)
            .unwrap_or(Config { stages: 2, ..config })
    }

    /// Like [`Config::check`].
    pub fn check_config(self, config: Config, device: &Device) -> Result<()> {
        Config { stages: config.stages.min(2), ..config }.check(DType::BF16, device)?;
        ensure!(
            config.backend != Backend::Hopper
                || config.stages <= 16 && self.epilogue_stages(config, device).is_some(),
            Limit,
            "config",
            "is {config}, but the stages of {}x{BLOCK_N} tiles in {:?} do not fit in {} bytes of shared memory",
            config.tile_rows,
            self.format,
            device.shared_bytes
        );
        Ok(())
    }
}
