//! From the command line to the variants to build.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use fusewire_catalogue::{CutlassInstance, cutlass_instances, units};
use fusewire_core::jit::{Arch, Unit};
use fusewire_core::kernel::Coverage;
use fusewire_core::{Device, open_gpu};
use serde::Serialize;

use super::recording;

#[derive(clap::Args)]
pub struct Selection {
    /// Architectures, like 80,90a, or `all` [default: this GPU's, else 90a]
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    arch: Vec<String>,
    /// Builds only these folders of kernels/, like padding,cutlass, and adds them to what is built
    #[arg(long, value_name = "A,B", value_delimiter = ',')]
    family: Vec<String>,
    /// Which variants to build
    #[arg(long, value_enum, default_value_t = Set::Default, conflicts_with_all = ["recorded", "kernel"])]
    set: Set,
    /// Builds exactly the variants in a file that FUSEWIRE_RECORD named
    #[arg(long, value_name = "FILE")]
    recorded: Vec<PathBuf>,
    /// Adds one variant to what is built, as an error or a recording names it
    #[arg(long, value_name = "NAME")]
    kernel: Vec<String>,
    /// Leaves out the CUTLASS back end, which is only checked here: cargo builds it
    #[arg(long)]
    no_cutlass: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum Set {
    /// One variant of each source
    Sources,
    /// The demo, and every operation in BF16
    Default,
    /// Every pair of options
    Pairs,
    /// Every variant, which takes hours
    Full,
}

/// What to build, architecture by architecture.
#[derive(Default)]
pub struct Plan {
    pub units: Vec<(Arch, Unit)>,
    pub instances: Vec<CutlassInstance>,
    pub unavailable: Vec<Unavailable>,
}

/// A kernel that an architecture cannot have.
#[derive(Serialize)]
pub struct Unavailable {
    pub source: &'static str,
    pub arch: String,
}

impl Selection {
    /// Whether the kernels that were built before are to stay.
    pub fn is_partial(&self) -> bool {
        !self.family.is_empty() || !self.kernel.is_empty() && self.recorded.is_empty()
    }

    pub fn plan(&self) -> Result<Plan> {
        let known: Vec<Unit> = Arch::ALL.iter().flat_map(|&arch| units(arch, Coverage::Sources)).collect();
        let named = self.named(&known)?;
        let sources = self.sources(&known, named.as_deref())?;
        let mut plan = Plan::default();
        for arch in self.archs()? {
            let mut instances = cutlass_instances(arch, self.coverage());
            let mut possible = sources_of(&units(arch, Coverage::Sources));
            possible.extend(instances.first().map(|_| CutlassInstance::SOURCE));

            let mut units = named.clone().unwrap_or_else(|| units(arch, self.coverage()));
            let (wanted, mut seen) = (&sources & &possible, HashSet::new());
            units.retain(|unit| wanted.contains(unit.source.file.path) && seen.insert(unit.to_string()));
            instances.retain(|_| wanted.contains(CutlassInstance::SOURCE));

            plan.units.extend(units.into_iter().map(|unit| (arch, unit)));
            plan.instances.extend(instances);
            let unavailable = sources.difference(&possible);
            plan.unavailable.extend(unavailable.map(|source| Unavailable { source, arch: arch.to_string() }));
        }
        Ok(plan)
    }

    /// The variants that were asked for by name, if any were.
    fn named(&self, known: &[Unit]) -> Result<Option<Vec<Unit>>> {
        let mut units: Vec<Unit> = self
            .kernel
            .iter()
            .map(|name| recording::resolve(name, known))
            .collect::<Result<Vec<_>>>()?
            .concat();
        for path in &self.recorded {
            units.extend(recording::read(path, known)?);
        }
        Ok(Some(units).filter(|units| !units.is_empty()))
    }

    /// The sources that were asked for, whether or not an architecture can have them.
    fn sources(&self, known: &[Unit], named: Option<&[Unit]>) -> Result<BTreeSet<&'static str>> {
        let family = |source: &'static str| source.rsplit('/').nth(1).unwrap_or_default();
        let families: BTreeSet<&str> =
            sources_of(known).into_iter().chain([CutlassInstance::SOURCE]).map(family).collect();
        let chosen: Vec<String> = self
            .family
            .iter()
            .map(|name| name.trim().to_lowercase().replace('_', "-").replace("fusewire-", ""))
            .collect();
        for name in &chosen {
            ensure!(families.contains(name.as_str()), "there is no family {name:?}, only {families:?}");
        }
        let mut sources = sources_of(named.unwrap_or(known));
        sources.extend((named.is_none() && !self.no_cutlass).then_some(CutlassInstance::SOURCE));
        sources.retain(|source| chosen.is_empty() || chosen.iter().any(|name| name == family(source)));
        ensure!(!sources.is_empty(), "these options leave no kernel to build");
        Ok(sources)
    }

    fn archs(&self) -> Result<Vec<Arch>> {
        let mut archs = Vec::new();
        for name in &self.arch {
            match name.trim() {
                "all" => archs.extend(Arch::ALL),
                name => archs.push(name.parse()?),
            }
        }
        if archs.is_empty() {
            archs.push(match open_gpu(0) {
                Ok(context) => Device::of(&context)?.arch,
                Err(_) => Arch::from_env()?.unwrap_or(Arch::HOPPER),
            });
        }
        let mut seen = HashSet::new();
        archs.retain(|&arch| seen.insert(arch));
        Ok(archs)
    }

    fn coverage(&self) -> Coverage {
        match self.set {
            Set::Sources => Coverage::Sources,
            Set::Default => Coverage::Default,
            Set::Pairs => Coverage::Pairs,
            Set::Full => Coverage::Full,
        }
    }
}

fn sources_of(units: &[Unit]) -> BTreeSet<&'static str> {
    units.iter().map(|unit| unit.source.file.path).collect()
}
