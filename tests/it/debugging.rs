//! What a user looks at when a value is wrong or a step is slow: faults, stages, profiles, tensors.

use opforge::__private::Tune;
use opforge::__private::codegen::ir::{Value, oracle};
use opforge::__private::codegen::{plan, transform};
use opforge::__private::raw_call;
use opforge::ops::{Attention, paged_attention};
use opforge::{Device, Error, Result, Tensor, bf16, op, save_tensors};

const CPU: Device = Device::cpu();

fn ramp(device: &Device, shape: &[usize]) -> Tensor<f32> {
    let values = (0..shape.iter().product()).map(|at: usize| at as f32);
    Tensor::from_vec(device, values.collect(), shape).unwrap()
}

fn ids(device: &Device, values: &[i64]) -> Tensor<i64> {
    Tensor::from_slice(device, values, &[values.len()]).unwrap()
}

const LOOKUP_LINE: u32 = line!() + 3;
#[op(dynamic(V))]
fn lookup(table: [f32; [V, D]], ids: [i64; [N]]) -> [f32; [N, D]] {
    |n, d| table[[ids[[n]], d]]
}

#[op]
fn spans(x: [f32; [L]], ids: [i64; [M]], ends: [i64; [N]]) -> [f32; [N]] {
    |n| sum(0..ends[[n]], |j| x[[ids[[j]]]])
}

#[op]
fn scaled_ids(x: [f32; [L]], ids: [i64; [N]]) -> [f32; [N, 4]] {
    |n, d| x[[4 * ids[[n]].clamp(-9, 9) + d]]
}

fn fault_of<T>(device: &Device, outcome: Result<T>) -> String {
    let fault = outcome.err().or_else(|| device.take_fault());
    assert!(matches!(fault, Some(Error::Fault { .. })), "{fault:?}");
    fault.unwrap().to_string()
}

fn faults_name_their_numbers(device: &Device) {
    let table = ramp(device, &[37, 2]);
    for bad in [37, -1, 1 << 40, -(1 << 60)] {
        assert_eq!(
            fault_of(device, lookup(&table, &ids(device, &[3, bad, 0]))),
            format!(
                "lookup: fault: index {bad} into axis 0 of `table` is out of range 0..37, at debugging.rs:{LOOKUP_LINE}"
            )
        );
    }
    for wild in [i64::MIN, i64::MAX] {
        let fault = fault_of(device, lookup(&table, &ids(device, &[wild])));
        assert!(fault.contains("an index into axis 0"), "{fault}");
    }
    let x = ramp(device, &[8]);
    let fault = fault_of(
        device,
        spans(&x, &ids(device, &[0, -7, 99]), &ids(device, &[1, 2])),
    );
    assert!(
        fault.contains("index -7 into axis 0 of `x` is out of range 0..8"),
        "{fault}"
    );
    let fault = fault_of(device, scaled_ids(&x, &ids(device, &[1, 5])));
    assert!(fault.contains("index 20 into"), "{fault}");

    let (q, k) = (ramp(device, &[1, 1, 2, 16]), ramp(device, &[3, 32, 1, 16]));
    let (pages, length) = (
        ids(device, &[2, 6, 0, 77]).reshape(&[1, 4]).unwrap(),
        ids(device, &[70]),
    );
    let outcome = paged_attention(&q, &k, &k, &pages, &length, Attention::new().causal(true));
    let fault = fault_of(device, outcome);
    assert!(
        fault.contains("index 6 into axis 0 of `k` is out of range 0..3, at attend.rs:"),
        "{fault}"
    );
}

#[test]
fn a_fault_names_the_tensor_the_index_the_bound_and_the_line() {
    faults_name_their_numbers(&CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_fault_names_the_tensor_the_index_the_bound_and_the_line() {
    let own = Device::cuda(0)
        .unwrap()
        .stream()
        .unwrap()
        .context()
        .new_stream();
    faults_name_their_numbers(&Device::from_stream(own.unwrap()).unwrap());
}

#[test]
fn a_kernel_reports_the_index_and_a_dynamic_bound() {
    let (table, given) = (ramp(&CPU, &[37, 2]), ids(&CPU, &[3, 40, 0]));
    let call = lookup::call(&table, &given);
    let (program, request, ints) = raw_call(&call).to_be_planned(None).unwrap();
    let tensors = vec![
        vec![Value::Real(1.0); 64 * 2],
        [3, 40, 0].map(Value::Int).into(),
    ];
    let arguments = oracle::Arguments {
        tensors,
        ints,
        reals: Vec::new(),
    };
    let outcome = plan::interpret(&transform::prepare(program).unwrap(), &request, &arguments);
    let [fault] = &outcome.unwrap().faults[..] else {
        panic!("not one fault")
    };
    assert!(
        fault.starts_with("index 40 into axis 0 of `table` is out of range 0..37"),
        "{fault}"
    );
}

#[test]
fn an_index_that_is_always_out_of_range_is_named_before_the_launch() {
    #[op]
    fn next(x: [f32; [L]]) -> [f32; [L]] {
        |i| x[[i + 1]]
    }
    let error = next(&ramp(&CPU, &[5])).unwrap_err();
    assert!(matches!(error, Error::Call { .. }));
    assert!(
        error
            .to_string()
            .contains("index 5 into axis 0 of `x` is out of range 0..5, at debugging.rs:"),
        "{error}"
    );
}

#[op]
fn centred<T: Float>(x: [T; [L]]) -> [T; [L]] {
    let mean: [real; []] = || sum(0..L, |i| x[[i]]) / L as real;
    |i| x[[i]] - mean[[]]
}

#[op]
fn count_above(x: [f32; [L]], counts: &mut [i32; [K]]) {
    let offsets: [f32; [L]] = centred(x);
    let bins: [i32; [L]] = |i| offsets[[i]] as i64;
    counts.add(0..L, |i| ([bins[[i]]], 1));
}

#[test]
fn a_call_gives_any_named_stage() {
    let x = Tensor::from_slice(&CPU, &[1.0, 2.0, 6.0], &[3]).unwrap();
    let mut counts = Tensor::<i32>::zeros(&CPU, &[4]).unwrap();
    let call = count_above::call(&x, &mut counts);
    let stage = |name| {
        call.stage::<f32>(name)
            .run()
            .and_then(|stage| stage.to_vec())
    };
    assert_eq!(stage("offsets").unwrap(), [-2.0, -1.0, 3.0]);
    assert_eq!(stage("centred::mean").unwrap(), [3.0]);
    // These are the indices that make the op itself fault.
    assert_eq!(
        call.stage::<i64>("bins").run().unwrap().to_vec().unwrap(),
        [-2, -1, 3]
    );
    assert_eq!(
        stage("mean").unwrap_err().to_string(),
        "count_above: there is no stage `mean`; there are: bins, centred::mean, counts, offsets"
    );
    assert!(
        stage("bins")
            .unwrap_err()
            .to_string()
            .ends_with("`bins` is i32, which f32 cannot hold")
    );
    assert_eq!(counts.to_vec().unwrap(), [0; 4]);
    assert!(centred::vjp(&x, &x).x.stage::<f32>("mean").run().is_err());
}

#[test]
fn the_scores_of_fused_attention_are_a_stage_too() {
    let q = ramp(&CPU, &[1, 1, 128, 16]);
    let call = opforge::ops::attention::call(&q, &q, &q, None, None, Attention::new().causal(true));
    let scores = call.stage::<f32>("scores").run().unwrap().to_vec().unwrap();
    let first: f32 = (0..16).map(|d| (d * d) as f32).sum();
    assert_eq!(scores[..2], [first / 4.0, f32::NEG_INFINITY]);
}

fn profile_has_a_row_for_each_kernel(device: &Device) -> Vec<Vec<String>> {
    let (table, given) = (ramp(device, &[37, 2]), ids(device, &[3, 4, 0]));
    let text = lookup::call(&table, &given).profile().unwrap();
    assert!(
        text.contains("checks on the data") && text.contains("`lookup` (f32 [3, 2])"),
        "{text}"
    );
    let words = |line: &str| Vec::from_iter(line.split_whitespace().map(str::to_owned));
    let rows = Vec::from_iter(text.lines().skip(2).map(words));
    let times = Vec::from_iter(rows.iter().map(|row| row[0].parse::<f64>().unwrap()));
    let (total, parts) = times.split_last().unwrap();
    assert!((total - parts.iter().sum::<f64>()).abs() < 0.2, "{text}");

    let (x, mut counts) = (
        ramp(device, &[1]),
        Tensor::<i32>::zeros(device, &[1]).unwrap(),
    );
    count_above::call(&x, &mut counts).profile().unwrap();
    assert_eq!(counts.to_vec().unwrap(), [1]);
    rows
}

#[test]
fn a_profile_lists_the_steps_and_writes_once() {
    let rows = profile_has_a_row_for_each_kernel(&CPU);
    assert!(rows.iter().all(|row| row[1] == "-"));

    // On a GPU, so small a check takes no launch of its own.
    let (table, given) = (ramp(&CPU, &[37, 2]), ids(&CPU, &[3, 4, 0]));
    let plan = lookup::call(&table, &given).plan(None).unwrap();
    assert_eq!(
        plan.labels,
        ["`lookup` (f32 [3, 2]) and checks on the data"]
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_a_profile_has_predictions() {
    let rows = profile_has_a_row_for_each_kernel(&crate::runtime::own_stream().unwrap());
    assert!(rows.iter().all(|row| row[1].parse::<f64>().unwrap() > 0.0));
}

#[test]
fn tensors_print() {
    let small = Tensor::from_vec(&CPU, vec![1.0_f32, -2.5, 30.0, 4.0], &[2, 2]).unwrap();
    assert_eq!(
        small.to_string(),
        "[[ 1.0, -2.5],\n [30.0,  4.0]]\nf32 [2, 2] on cpu"
    );
    let column = small
        .view()
        .narrow(1, 0, 1)
        .unwrap()
        .permute(&[1, 0])
        .unwrap();
    assert_eq!(
        format!("{column:.2}"),
        "[[ 1.00, 30.00]]\nf32 [1, 2] on cpu"
    );
    let long = Tensor::from_vec(&CPU, (0..2000).collect(), &[2000]).unwrap();
    assert_eq!(
        format!("{long:.1}"),
        "[   0,    1,    2, ..., 1997, 1998, 1999]\ni32 [2000] on cpu"
    );
    assert_eq!(ramp(&CPU, &[]).to_string(), "0.0\nf32 [] on cpu");
    assert_eq!(ramp(&CPU, &[3, 0]).to_string(), "[]\nf32 [3, 0] on cpu");
    assert_eq!(ramp(&CPU, &[100, 100]).to_string().lines().count(), 8);
}

fn a_clone_has_memory_of_its_own(device: &Device) {
    let mut first = ramp(device, &[3]);
    let second = first.clone();
    first.copy_from_slice(&[9.0; 3]).unwrap();
    assert_eq!(second.to_vec().unwrap(), [0.0, 1.0, 2.0]);
}

#[test]
fn tensors_clone() {
    a_clone_has_memory_of_its_own(&CPU);
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_tensors_clone() {
    a_clone_has_memory_of_its_own(&Device::cuda(0).unwrap());
}

#[test]
fn tensors_are_saved_and_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let (path, x) = (folder.path().join("a.safetensors"), ramp(&CPU, &[2, 3]));
    let transposed = x.view().permute(&[1, 0]).unwrap();
    save_tensors(&path, &[("x", &transposed), ("ids", &ids(&CPU, &[7, -1]))]).unwrap();
    let bytes = std::fs::read(&path).unwrap();
    assert_eq!(
        safetensors::SafeTensors::deserialize(&bytes)
            .unwrap()
            .tensor("x")
            .unwrap()
            .shape(),
        [3, 2]
    );
    let narrow = Tensor::<bf16>::load(&CPU, &path, "x")
        .unwrap()
        .to_vec()
        .unwrap();
    assert_eq!(narrow, [0.0, 3.0, 1.0, 4.0, 2.0, 5.0].map(bf16::from_f32));
    assert_eq!(
        Tensor::<i64>::load(&CPU, &path, "ids")
            .unwrap()
            .to_vec()
            .unwrap(),
        [7, -1]
    );

    let error = |name| {
        Tensor::<f32>::load(&CPU, &path, name)
            .unwrap_err()
            .to_string()
    };
    assert!(error("y").ends_with("a.safetensors: there is no tensor `y`"));
    assert!(error("ids").ends_with("`ids`: it is i64, not f32"));
    assert!(matches!(
        save_tensors(&path, &[("x", &x), ("x", &x)]),
        Err(Error::File(_))
    ));
    assert_eq!(std::fs::read(&path).unwrap(), bytes);
    for len in [0, 5, 20, bytes.len() - 1] {
        std::fs::write(&path, &bytes[..len]).unwrap();
        assert!(error("x").contains("is not a safetensors file"), "{len}");
    }
    x.save(&path, "x").unwrap();
    assert_eq!(
        Tensor::<f32>::load(&CPU, &path, "x").unwrap().shape(),
        [2, 3]
    );
}

#[test]
fn shared_helpers_give_tuples() {
    #[op]
    fn parts(x: real) -> (i64, real, bool) {
        (x.floor() as i64, x - x.floor(), x < 0.0)
    }
    #[op]
    fn swapped(x: real) -> (real, i64) {
        let (whole, rest, _) = parts(x);
        (rest, whole)
    }
    #[op]
    fn mixed(x: [f32; [L]]) -> [f32; [L]] {
        |i| {
            let both = swapped(x[[i]]);
            if parts(x[[i]]).2 {
                both.1 as real
            } else {
                3.0 * both.0
            }
        }
    }
    let x = Tensor::from_slice(&CPU, &[-1.5, 2.25], &[2]).unwrap();
    assert_eq!(mixed(&x).unwrap().to_vec().unwrap(), [-2.0, 0.75]);
    assert_eq!(
        mixed::vjp(&x, &x).x.run().unwrap().to_vec().unwrap(),
        [0.0, 6.75]
    );
}
