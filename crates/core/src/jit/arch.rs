//! GPU architectures as the compiler names them.

use std::{fmt, str::FromStr};

use crate::{Error, Result, Rule};

/// What a kernel is compiled for: machine code for one GPU generation, or PTX that newer ones can run too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arch {
    capability: u32,
    ptx: bool,
}

impl Arch {
    /// The tuned target, `sm_90a`.
    pub const HOPPER: Self = Self::sm(90);
    /// The architectures that every release is compiled for.
    pub const ALL: &[Self] =
        &[Self::sm(75), Self::sm(80), Self::sm(89), Self::HOPPER, Self::sm(100), Self::sm(120)];

    /// Machine code for a compute capability, given as `10 * major + minor`.
    pub const fn sm(capability: u32) -> Self {
        Self { capability, ptx: false }
    }

    /// The compute capability, as `10 * major + minor`.
    pub const fn capability(self) -> u32 {
        self.capability
    }

    /// The shared memory that a block may have on every GPU of this compute capability.
    pub const fn shared_bytes(self) -> usize {
        1024 * match self.capability {
            ..80 => 64,
            80 | 87 => 163,
            90..120 => 227,
            _ => 99,
        }
    }

    /// Whether the driver finishes the compilation.
    pub const fn is_ptx(self) -> bool {
        self.ptx
    }

    /// The architecture that `FUSEWIRE_ARCH` names, if it is set.
    pub fn from_env() -> Result<Option<Self>> {
        let name = std::env::var_os("FUSEWIRE_ARCH").filter(|name| !name.is_empty());
        name.map(|name| Self::parse("FUSEWIRE_ARCH", &name.to_string_lossy())).transpose()
    }

    /// Whether a GPU of `capability` can run code for this architecture.
    pub fn runs_on(self, capability: u32) -> bool {
        match self {
            Self { ptx: true, .. } => self.capability <= capability,
            _ if self.is_specific() => self.capability == capability,
            _ => self.capability / 10 == capability / 10 && self.capability <= capability,
        }
    }

    /// This architecture, then the older ones whose machine code its GPUs run, nearest first.
    pub(super) fn stand_ins(self) -> impl Iterator<Item = Self> {
        // NVIDIA does not promise that for Tegra, which sm_87 is.
        let stands_in =
            move |older: &Self| !self.ptx && self.capability != 87 && older.runs_on(self.capability);
        [self].into_iter().chain((75..self.capability).rev().map(Self::sm).filter(stands_in))
    }

    /// From Hopper on, machine code is built with the instructions that only its own generation has.
    fn is_specific(self) -> bool {
        !self.ptx && self.capability >= 90
    }

    fn parse(argument: &'static str, name: &str) -> Result<Self> {
        let lower = name.trim().to_ascii_lowercase().replace(['_', '.'], "");
        let (ptx, number) = match lower.strip_prefix("compute") {
            Some(number) => (true, number),
            None => (false, lower.strip_prefix("sm").unwrap_or(&lower)),
        };
        match number.strip_suffix('a').unwrap_or(number).parse() {
            Ok(capability @ 75..1000) => Ok(Self { capability, ptx }),
            _ => Err(Error::invalid(
                argument,
                Rule::Value,
                format!("is {name:?}, but must name sm_75 or later, like 90a, sm_90a or compute_80"),
            )),
        }
    }
}

impl FromStr for Arch {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::parse("architecture", name)
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.ptx { "compute" } else { "sm" };
        write!(f, "{kind}_{}{}", self.capability, if self.is_specific() { "a" } else { "" })
    }
}
