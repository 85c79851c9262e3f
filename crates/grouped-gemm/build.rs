//! With the `cutlass` feature, compiles CUTLASS's kernels and links them. Without it, does nothing.

#[cfg(feature = "cutlass")]
#[path = "build/cutlass.rs"]
mod cutlass;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "cutlass")]
    if let Err(error) = cutlass::build() {
        error.to_string().lines().for_each(|line| println!("cargo::error={line}"));
    }
}
