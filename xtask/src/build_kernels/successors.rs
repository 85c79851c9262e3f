//! The kernels that a program needs today in the place of those that an earlier release recorded for it.

/// What marks a recording of the first release's expert layer.
const FIRST_LAYER: &str = "moe/route.cu [THREADS=1024 SHARED_BYTES=0 CLUSTER=1 PARAMS_BYTES=72]";

/// That layer made every FP8 cast in both directions.
const FIRST_LAYER_CAST: &str = "transpose/cast.cu [INPUT=BF16 OUTPUT=E4M3 FUSION=Fusion::None ACTIVATION=Relu \
                                SCALING=Scaling::Block1x128 ROWWISE=true COLUMNWISE=true DBIAS=false";

/// The names that `name` stands for in `recording`.
pub fn of(name: &str, recording: &str) -> Vec<String> {
    let mut names = of_gemm(name).unwrap_or_else(|| of_cast(name, recording));
    if name.contains("hopper_gemm.cu") && name.contains(" R_INPUT=") {
        names.extend(with_shared_gather(name));
        names.extend(recording.contains(FIRST_LAYER).then(|| in_the_layer(name)).flatten());
    }
    names
}

fn value_of<'a>(name: &'a str, constant: &str) -> &'a str {
    name.split([' ', '[', ']']).find_map(|pair| pair.strip_prefix(constant)?.strip_prefix('=')).unwrap_or("")
}

fn with(name: &str, changes: &[(&str, &str)]) -> String {
    changes.iter().fold(name.into(), |name, (constant, value)| {
        name.replace(&format!(" {constant}={}", value_of(&name, constant)), &format!(" {constant}={value}"))
    })
}

/// The first release had no cluster where the first input is gathered.
fn with_shared_gather(name: &str) -> Option<String> {
    let can_share = value_of(name, "R_STORAGE") == "Storage::Gathered" && value_of(name, "TILE_ROWS") != "64";
    can_share.then(|| with(name, &[("CLUSTER", "2")]))
}

/// What the layer has in place of one of its first products. It now gathers where it copied, and casts in the epilogue.
fn in_the_layer(name: &str) -> Option<String> {
    if value_of(name, "R_STORAGE") != "Storage::Packed" || value_of(name, "C_STORAGE") == "Storage::Gathered"
    {
        return None;
    }
    if value_of(name, "R_INPUT") != "E4M3" {
        return Some(with(name, &[("R_STORAGE", "Storage::Gathered")]));
    }
    let is_forward = value_of(name, "PASS") == "Pass::Forward";
    let [rows, stages, bytes] = match (is_forward, value_of(name, "TILE_ROWS")) {
        (true, "64") => ["64", "8", "232448"],
        (true, "192") => ["192", "4", "199680"],
        (_, "64" | "128") => ["128", "6", "232448"],
        _ => ["256", "4", "232448"],
    };
    let cluster = if is_forward { "2" } else { value_of(name, "CLUSTER") };
    let tiles = [("TILE_ROWS", rows), ("STAGES", stages), ("SHARED_BYTES", bytes), ("CLUSTER", cluster)];
    Some(with(&with(name, &tiles), &[("EXIT", "Epilogue::SwigluCodes"), ("EXIT_BOXES", "2")]))
}

/// The first release's highest FP8 tiles with a scale for every line of B. Those scales now take 3 KiB more, and
/// unless a config names four stages, there are three.
fn of_gemm(name: &str) -> Option<Vec<String>> {
    if !(name.contains(" C_LINE_SCALES=true ") && name.contains(" TILE_ROWS=256 ")) {
        return None;
    }
    let bytes: u32 = name.split_once("SHARED_BYTES=")?.1.split(' ').next()?.parse().ok()?;
    let sized =
        |name: &str, now: u32| name.replace(&format!("SHARED_BYTES={bytes}"), &format!("SHARED_BYTES={now}"));
    let three_stages = name.replace(" STAGES=4 ", " STAGES=3 ").replace("EXIT_BOXES=1", "EXIT_BOXES=2");
    let chosen = name.contains(" STAGES=4 ").then(|| sized(&three_stages, 187_392));
    Some(chosen.into_iter().chain([sized(name, bytes.saturating_add(3072))]).collect())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_highest_fp8_wgrad_gets_room_for_its_scales_under_every_config() {
        let name = |stages, boxes, bytes| {
            format!(
                "[ C_LINE_SCALES=true TILE_ROWS=256 STAGES={stages} EXIT_BOXES={boxes} SHARED_BYTES={bytes} ]"
            )
        };
        assert_eq!(of(&name(4, 1, 217_088), ""), [name(3, 2, 187_392), name(4, 1, 220_160)]);
        assert_eq!(of(&name(3, 2, 184_320), ""), [name(3, 2, 187_392)]);
    }
}
