//! The kernels that a program needs today in the place of those that an earlier release recorded for it.

/// What marks a recording of the first release's expert layer.
const FIRST_LAYER: &str = "moe/route.cu [THREADS=1024 SHARED_BYTES=0 CLUSTER=1 PARAMS_BYTES=72]";

/// That layer made every FP8 cast in both directions.
const FIRST_LAYER_CAST: &str = "transpose/cast.cu [INPUT=BF16 OUTPUT=E4M3 FUSION=Fusion::None ACTIVATION=Relu \
                                SCALING=Scaling::Block1x128 ROWWISE=true COLUMNWISE=true DBIAS=false";

/// The names that `name` stands for in `recording`, with itself among them.
pub fn of(name: &str, recording: &str) -> Vec<String> {
    let mut names = vec![name.to_string()];
    if !(name.starts_with(FIRST_LAYER_CAST) && recording.contains(FIRST_LAYER)) {
        return names;
    }
    if name.contains("SOURCE=Source::Gathered") {
        // `x` is now cast rowwise in the forward pass, and columnwise in the backward pass.
        let aligned = name.contains("ALIGNED=true");
        names.push(format!(
            "moe/dispatch_codes.cu [ALIGNED={aligned} THREADS=256 SHARED_BYTES=0 CLUSTER=1 PARAMS_BYTES=104]"
        ));
        names.push(name.replace("ROWWISE=true", "ROWWISE=false"));
    } else if name.contains("SOURCE=Source::Routed") {
        // Where the gradient of `up` is deferred, no wgrad reads the codes of `dproduct`.
        names.push(name.replace("COLUMNWISE=true", "COLUMNWISE=false"));
    }
    names
}
