//! The two promises to users of commit 06af08c: their programs keep compiling, and their files keep opening.
//!
//! `src/api` was generated from rustdoc's list of that commit's public items. It imports every name, calls every
//! function under its signature, and uses every field, variant, constant and trait implementation. It only has to
//! compile. `fixtures` holds files that the commit wrote, which the tests open.
//!
//! Both are frozen. If either fails, change the library.

#[rustfmt::skip]
#[allow(dead_code, deprecated, unused_imports, clippy::all, clippy::undocumented_unsafe_blocks)]
mod api {
    mod core;
    mod grouped_gemm;
    mod hadamard;
    mod moe;
    mod padding;
    mod transpose;
}
