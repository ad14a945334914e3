//! The `opforge` command.

use std::fs;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

const OPS: &str = "
#[op]
fn pick<T: Float, I: Int>(x: [T; [L]], at: [I; [M]], by: f32) -> [T; [M]] {
    |m| by * x[[at[[m]]]]
}

#[op]
fn bump<T: Float, I: Int>(x: &mut [T; [L]], at: [I; [M]]) {
    x.add(0..M, |m| ([at[[m]]], 10.0));
}

#[op(dynamic(L))]
fn doubled_sum(x: [f32; [L]]) -> [f32; []] {
    let doubled: [f32; [L]] = |i| 2.0 * x[[i]];
    || sum(0..L, |i| doubled[[i]])
}";

struct Folder(tempfile::TempDir);

impl Folder {
    /// Holds `ops.rs`, and `in` with x = [1, 2, 3], the given `at`, and a cotangent of ones.
    fn new(at: [u8; 2]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (x, ones) = (bytes(&[1.0, 2.0, 3.0]), bytes(&[1.0; 2]));
        let tensors = [
            ("x", TensorView::new(Dtype::F32, vec![3], &x).unwrap()),
            ("at", TensorView::new(Dtype::U8, vec![2], &at).unwrap()),
            (
                "cotangent",
                TensorView::new(Dtype::F32, vec![2], &ones).unwrap(),
            ),
        ];
        safetensors::serialize_to_file(tensors, None, &folder.path().join("in")).unwrap();
        fs::write(folder.path().join("ops.rs"), OPS).unwrap();
        Self(folder)
    }

    /// What the command printed: to stdout if it succeeded, to stderr if its status was 1.
    fn opforge(&self, line: &str) -> Result<String, String> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_opforge"));
        command.args(line.split(' ')).current_dir(&self.0);
        command
            .env("OPFORGE_CACHE_DIR", "cache")
            .env_remove("OPFORGE_CACHE_MB");
        let output = command.output().unwrap();
        match output.status.code() {
            Some(0) => Ok(String::from_utf8(output.stdout).unwrap()),
            Some(1) => Err(String::from_utf8(output.stderr).unwrap()),
            _ => panic!("{output:?}"),
        }
    }

    fn read(&self, name: &str) -> Option<Vec<u8>> {
        fs::read(self.0.path().join(name)).ok()
    }
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

#[test]
fn run_writes_outputs_and_gradients() {
    let folder = Folder::new([2, 2]);
    folder
        .opforge("run ops.rs pick --in in --out out --arg by=-2 --grad x --device cpu")
        .unwrap();
    let file = folder.read("out").unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(file.tensor("out").unwrap().data(), bytes(&[-6.0, -6.0]));
    assert_eq!(file.tensor("grad_x").unwrap().data()[8..], bytes(&[-4.0]));
}

#[test]
fn run_gives_a_written_parameter_under_its_name() {
    let folder = Folder::new([2, 2]);
    let before = folder.read("in");
    folder
        .opforge("run ops.rs bump --in in --out out --device cpu")
        .unwrap();
    let file = folder.read("out").unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(file.names(), ["x"]);
    assert_eq!(file.tensor("x").unwrap().data(), bytes(&[1.0, 2.0, 23.0]));
    assert_eq!(folder.read("in"), before);
}

#[test]
fn an_error_has_status_one_and_leaves_no_file() {
    let folder = Folder::new([0, 3]);
    for (line, words) in [
        (
            "run ops.rs pick --in in --out out --arg by=2",
            "pick: fault",
        ),
        ("run ops.rs pick --in in --out out", "pick: `by` is missing"),
        ("run ops.rs pick --in in --out out --arg by", "no `=`"),
        (
            "run ops.rs pick --in ops.rs --out out --arg by=2",
            "ops.rs is not a safetensors file",
        ),
        ("run ops.rs bump --in in --out out --grad x", "`&mut`"),
        ("run ops.rs peck --in in --out out", "no tensor op `peck`"),
        ("run gone.rs pick --in in --out out", "gone.rs: "),
        (
            "emit ops.rs pick --shape x=3 --shape at=2 --arg by=2 --grad at",
            "pick: ",
        ),
        ("emit ops.rs pick --shape x=3,-1", "`-1` is not a size"),
        ("compile ops.rs pick --arch 90", "sm_90"),
    ] {
        let error = folder.opforge(line).unwrap_err();
        assert!(error.contains(words), "{line}: {error}");
        assert_eq!(folder.read("out"), None);
    }
}

#[test]
fn check_points_at_the_mistake() {
    let folder = Folder::new([0, 0]);
    folder.opforge("check ops.rs").unwrap();
    fs::write(
        folder.0.path().join("bad.rs"),
        OPS.replace("by * x", "by * y"),
    )
    .unwrap();
    let error = folder.opforge("check bad.rs").unwrap_err();
    assert!(error.contains("bad.rs:4:14: "), "{error}");
}

#[test]
fn other_formats_are_named() {
    let folder = Folder::new([0, 0]);
    let whole = folder.read("in").unwrap();
    for (contents, words) in [
        (&b"PK\x03\x04\0\0\x08\x08\0\0\0\0"[..], "`torch.save`"),
        (
            b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19.",
            "`torch.save`",
        ),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x93NUMPY\x01\0v\0{'descr'", "NumPy"),
        (b"GGUF\x03\0\0\0\0\0", "header"),
        (b"", "empty"),
        (&whole[..20], "cut short"),
        (&whole[..whole.len() - 1], "cut short"),
    ] {
        fs::write(folder.0.path().join("other"), contents).unwrap();
        let error = folder.opforge("run ops.rs pick --in other --out out --arg by=2");
        let error = error.unwrap_err();
        assert!(error.contains("other is not a safetensors file"), "{error}");
        assert!(error.contains(words), "{error}");
    }
}

#[test]
fn ops_in_modules_are_checked_and_named() {
    let folder = Folder::new([0, 0]);
    let write = |name, text: &str| fs::write(folder.0.path().join(name), text).unwrap();
    write("lib.rs", &format!("mod ops; mod m {{ {OPS} }}"));
    assert_eq!(
        folder.opforge("check lib.rs").unwrap(),
        "lib.rs: 6 checked\n"
    );
    let line = "run lib.rs m::pick --in in --out out --arg by=2 --device cpu";
    folder.opforge(line).unwrap();
    write("ops.rs", &OPS.replace("by * x", "by * y"));
    let error = folder.opforge("check lib.rs").unwrap_err();
    assert!(error.starts_with("error: ops.rs:4:14: "), "{error}");
}

#[test]
fn standard_ops_go_by_name() {
    let folder = Folder::new([0, 0]);
    let line = "run opforge::ops flip --in in --out out --arg axis=0 --device cpu";
    folder.opforge(line).unwrap();
    let file = folder.read("out").unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(file.tensor("out").unwrap().data(), bytes(&[3.0, 2.0, 1.0]));
    let line = "emit opforge::ops conv2d --shape img=1,3,8,8 --shape filters=4,3,3,3 --arg pad=1,1";
    assert!(folder.opforge(line).unwrap().contains("__global__"));
}

#[test]
fn emit_prints_source_and_geometry() {
    let line = "emit ops.rs pick --shape x=3 --shape at=2 --dtype T=f16 --arg by=2";
    let text = Folder::new([0, 0]).opforge(line).unwrap();
    assert!(
        text.contains("__global__") && text.contains("grid (1, 1, 1)"),
        "{text}"
    );
}

#[test]
fn doctor_reports_each_part() {
    let report = Folder::new([0, 0])
        .opforge("doctor")
        .unwrap_or_else(|report| report);
    for topic in ["driver ", "NVRTC ", "cache ", "GPU "] {
        assert!(
            report.lines().any(|line| line.starts_with(topic)),
            "{report}"
        );
    }
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_fills_the_cache_once() {
    let folder = Folder::new([0, 0]);
    let line = "compile ops.rs pick --arch sm_80 --shape x=3 --shape at=2 --arg by=2 --grad x";
    let first = folder.opforge(line).unwrap();
    let count = first.strip_suffix(" compiled, 0 cached\n").unwrap();
    assert!(count.parse::<u32>().unwrap() >= 2);
    assert_eq!(
        folder.opforge(line).unwrap(),
        format!("0 compiled, {count} cached\n")
    );
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_fills_the_cache_for_a_range_of_lengths() {
    let folder = Folder::new([0, 0]);
    let compile = |more: &str| folder.opforge(&format!("compile ops.rs doubled_sum {more}"));
    compile("--shape x=3 --lengths L=1..=40").unwrap();
    for length in [1, 2, 17, 32, 39] {
        assert!(
            compile(&format!("--shape x={length}"))
                .unwrap()
                .starts_with("0 compiled")
        );
    }
    assert!(!compile("--shape x=300").unwrap().starts_with("0 compiled"));
}

#[test]
fn run_gives_named_stages() {
    let folder = Folder::new([0, 0]);
    folder
        .opforge("run ops.rs doubled_sum --in in --out out --stage doubled --device cpu")
        .unwrap();
    let file = folder.read("out").unwrap();
    let file = SafeTensors::deserialize(&file).unwrap();
    assert_eq!(
        file.tensor("doubled").unwrap().data(),
        bytes(&[2.0, 4.0, 6.0])
    );
}

#[test]
fn profile_takes_shapes_and_files() {
    let folder = Folder::new([2, 0]);
    let profile = |more: &str| {
        folder.opforge(&format!(
            "profile ops.rs pick --arg by=2 --device cpu {more}"
        ))
    };
    assert!(
        profile("--shape x=9 --shape at=4")
            .unwrap()
            .contains("`pick` (f32 [4])")
    );
    assert!(
        profile("--shape x=9 --in in --grad x")
            .unwrap()
            .contains("(f32 [9])")
    );
    assert!(
        profile("--shape x=2 --in in")
            .unwrap_err()
            .contains("index 2 into axis 0 of `x` is out of range 0..2, at ops.rs:4")
    );
}
