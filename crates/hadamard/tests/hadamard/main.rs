//! Hadamard transforms: the references, the kernels' variants, and the kernels against the references.

mod fwht;
mod mxfp4;
mod nvfp4;
mod rht;

mod nvrtc {
    #[test]
    #[ignore = "needs NVRTC"]
    fn kernels_compile() {
        fusewire_testkit::compile_catalogue(fusewire_hadamard::catalogue);
    }
}
