//! The kernels that a program needs today in the place of those that an earlier release recorded for it.

/// What marks a recording of the first release's expert layer.
const FIRST_LAYER: &str = "moe/route.cu [THREADS=1024 SHARED_BYTES=0 CLUSTER=1 PARAMS_BYTES=72]";

/// That layer made every FP8 cast in both directions.
const FIRST_LAYER_CAST: &str = "transpose/cast.cu [INPUT=BF16 OUTPUT=E4M3 FUSION=Fusion::None ACTIVATION=Relu \
                                SCALING=Scaling::Block1x128 ROWWISE=true COLUMNWISE=true DBIAS=false";

/// The names that `name` stands for in `recording`.
pub fn of(name: &str, recording: &str) -> Vec<String> {
    if !is_first_gemm(name) {
        return of_cast(name, recording);
    }
    let of_layer = recording.contains(FIRST_LAYER).then(|| in_the_layer(name)).flatten();
    [name.to_string()].into_iter().chain(of_layer).collect()
}

/// Whether `name` is a GEMM in the first release's words. Its crate knows which of today's kernels those stand for.
pub fn is_first_gemm(name: &str) -> bool {
    name.contains("_gemm.cu") && name.contains(" R_INPUT=")
}

fn value_of<'a>(name: &'a str, constant: &str) -> &'a str {
    name.split([' ', '[', ']']).find_map(|pair| pair.strip_prefix(constant)?.strip_prefix('=')).unwrap_or("")
}

fn with(name: &str, constant: &str, value: &str) -> String {
    name.replace(&format!(" {constant}={}", value_of(name, constant)), &format!(" {constant}={value}"))
}

/// What the layer may have in place of one of its first products. It has a new rule for when to gather and when to copy,
/// and casts in the epilogue.
fn in_the_layer(name: &str) -> Option<String> {
    if name.contains("Storage::Gathered") {
        return Some(name.replace("Storage::Gathered", "Storage::Packed"));
    }
    if value_of(name, "R_STORAGE") != "Storage::Packed" {
        return None;
    }
    Some(match value_of(name, "R_INPUT") {
        "E4M3" => with(name, "EXIT", "Exit::Codes"),
        _ => with(name, "R_STORAGE", "Storage::Gathered"),
    })
}

fn of_cast(name: &str, recording: &str) -> Vec<String> {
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
        // Where no epilogue casts the units, each pass casts them in one direction.
        names.push(name.replace("COLUMNWISE=true", "COLUMNWISE=false"));
        names.push(name.replace("ROWWISE=true", "ROWWISE=false"));
    }
    names
}
