//! The instances of CUTLASS's kernel. The build script includes this file too, so it uses nothing but `std`.

/// One compilation of [`Instance::SOURCE`]. The fields are the names of variants of `Pass` and `DType`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance {
    /// The compute capability, as `10 * major + minor`.
    pub capability: u32,
    /// The pass.
    pub pass: &'static str,
    /// The type of both inputs.
    pub input: &'static str,
    /// The type of the output.
    pub output: &'static str,
}

impl Instance {
    /// The source, as a path under `kernels/`.
    pub const SOURCE: &str = "grouped-gemm/cutlass/cutlass_gemm.cu";

    /// All that can be built. The first of each architecture is the BF16 forward pass.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for capability in [90, 100] {
            for input in ["BF16", "F16"] {
                // Each takes nvcc most of a minute, so F32 is kept for where gradients are summed.
                let products = [("Forward", input), ("Dgrad", input), ("Wgrad", input), ("Wgrad", "F32")];
                all.extend(products.map(|(pass, output)| Self { capability, pass, input, output }));
            }
        }
        all
    }

    /// Its name among those of its architecture, like `wgrad_bf16_f32`.
    pub fn name(&self) -> String {
        format!("{}_{}_{}", self.pass, self.input, self.output).to_lowercase()
    }

    /// Its architecture, as nvcc names it.
    pub fn arch(&self) -> String {
        format!("sm_{}a", self.capability)
    }

    /// The symbol that it exports.
    pub fn entry(&self) -> String {
        format!("fusewire_cutlass_{}_{}", self.arch(), self.name())
    }

    /// The macros that specialise the source.
    pub fn constants(&self) -> Vec<(String, String)> {
        let constants = [
            ("CAPABILITY", self.capability.to_string()),
            ("PASS", self.pass.into()),
            ("INPUT", self.input.into()),
            ("OUTPUT", self.output.into()),
            ("ENTRY", self.entry()),
        ];
        constants.map(|(name, value)| (name.into(), value)).into()
    }
}
