//! Transposes and casts: the references, the kernels' variants, and the kernels against the references.

mod fixture;
mod gating;
mod gpu;
mod overflow;
mod properties;
mod recipe;
mod swizzle;

mod nvrtc {
    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile() {
        fusewire_testkit::compile_catalogue(|_, coverage| fusewire_transpose::catalogue(coverage));
    }
}
