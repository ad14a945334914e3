//! An op with `dynamic` gives what it gives without, and its lengths share plans and kernels.

mod sharing;

use opforge::__private::runtime::call::{Options, RawCall};
use opforge::__private::runtime::raw::{RawTensor, RawView};
use opforge::__private::untyped;
use opforge::text::Op;
use opforge::{Device, Result, Tensor, op};
use opforge_codegen::ir::Value;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::{DType, plan, transform};

const OPS: &str = include_str!("ops.txt");

/// An op's name, and its arguments for a length.
type Line = fn(usize) -> String;

const LINES: [Line; 28] = [
    |n| format!("scaled x={n} y={n}"),
    |n| format!("softmax x=3,{n}"),
    |n| format!("norm x={n},32 gain=32"),
    |n| format!("linear x={n},8 w=6,8 bias=6"),
    |n| format!("attention q=4,1,2 k=2,{n},2 v=2,{n},2 causal:false"),
    |n| format!("attention q=1,{n},2 k=1,{n},2 v=1,{n},2 causal:true"),
    |n| {
        format!(
            "decode q=1,4 k=1,{0},4 v=1,{0},4 len:{n}",
            n.max(32).next_power_of_two()
        )
    },
    |n| format!("filter x=2,{n} w=2,2,3"),
    |n| format!("padded x=1,3,{n} w=2,1,3,3"),
    |n| format!("pool x=3,{n}"),
    |n| format!("repeat x={n}"),
    |n| format!("roll x={n},2 by:{}", n * 7 % 23),
    |n| format!("reflect x={n}"),
    |n| format!("edges x={n}"),
    |n| format!("im2col x=1,3,{n}"),
    |n| format!("flatten x=3,{n}"),
    |n| format!("unflatten x={} like=3,{n}", 3 * n),
    |n| format!("column_sums x=2,3,{n}"),
    |n| format!("embed table=7,8 ids={n}"),
    |n| format!("tally w={n} ids={n} like=5"),
    |n| format!("running x={n}"),
    |n| format!("peaks x={n},3"),
    |n| format!("transpose x={n},12"),
    |n| format!("join a={n} b=9"),
    |n| format!("triples x={}", 3 * n),
    |n| format!("brightest x=2,5,{n}"),
    |n| format!("id_range w={n} ids={n}"),
    |n| format!("chamfer a={n},3 b=21,3"),
];

/// The line's op, with the list in its attribute or without.
fn parse(line: &str, is_dynamic: bool) -> Op {
    let name = line.split(' ').next().unwrap();
    let text = OPS
        .split("\n\n")
        .find(|text| text.contains(&format!("fn {name}(")));
    let (attribute, function) = text.unwrap().split_once('\n').unwrap();
    let attribute = if is_dynamic { attribute } else { "#[op]" };
    Op::parse(&format!("{attribute} {function}"), name).unwrap()
}

fn dynamic(line: &str) -> Op {
    parse(line, true)
}

fn fixed(line: &str) -> Op {
    parse(line, false)
}

/// Row-major strides with `gap` elements after each run of each axis, and the elements in all.
fn spaced(shape: &[usize], gap: usize) -> (Vec<usize>, usize) {
    let (mut strides, mut span) = (vec![0; shape.len()], 1);
    for axis in (0..shape.len()).rev() {
        (strides[axis], span) = (span, span * (shape[axis] + gap));
    }
    (strides, span)
}

struct Input {
    name: String,
    shape: Vec<usize>,
    values: Vec<Value>,
    /// Floats lie among NaNs.
    floats: Tensor<f32>,
    ids: Option<RawTensor>,
}

/// The tensors of a line, and a cotangent too if the gradients are wanted.
struct Case {
    line: String,
    device: Device,
    gap: usize,
    inputs: Vec<Input>,
}

impl Case {
    fn new(line: String, device: &Device, gap: usize) -> Case {
        let mut case = Case {
            line: line.clone(),
            device: device.clone(),
            gap,
            inputs: Vec::new(),
        };
        for (name, shape) in line.split(' ').filter_map(|word| word.split_once('=')) {
            case.add(name, shape.split(',').map(|n| n.parse().unwrap()).collect());
        }
        case
    }

    fn add(&mut self, name: &str, shape: Vec<usize>) {
        let (strides, span) = spaced(&shape, self.gap);
        let (mut memory, mut values) = (vec![f32::NAN; span], Vec::new());
        for position in 0..shape.iter().product() {
            let draw = (position + 57 * self.inputs.len()) * 7919 % 4099;
            let (mut rest, mut address) = (position, 0);
            for (size, stride) in shape.iter().zip(&strides).rev() {
                (address, rest) = (address + rest % size * stride, rest / size);
            }
            memory[address] = (0.25 + (draw / 4) as f32 / 1024.0) * [1.0, -1.0][draw % 2];
            values.push(match name {
                "ids" => Value::Int(draw as i64 % 7),
                _ => Value::Real(memory[address].into()),
            });
        }
        let ids = (name == "ids").then(|| {
            let bytes = Vec::from_iter(values.iter().flat_map(|id| id.int().to_le_bytes()));
            RawTensor::from_bytes(&self.device, DType::I64, &shape, &bytes).unwrap()
        });
        self.inputs.push(Input {
            name: name.to_owned(),
            floats: Tensor::from_slice(&self.device, &memory, &[span]).unwrap(),
            shape,
            values,
            ids,
        });
    }

    /// Turns to the gradients. False if the op refuses the line.
    fn add_cotangent(&mut self, op: &Op) -> bool {
        let types = self.call(op).output_types();
        types
            .map(|mut types| self.add("", types.remove(0).shape))
            .is_ok()
    }

    fn view<'a>(&self, input: &'a Input) -> RawView<'a> {
        if let Some(ids) = &input.ids {
            return ids.view();
        }
        let strides = spaced(&input.shape, self.gap).0;
        untyped(
            input
                .floats
                .view()
                .as_strided(&input.shape, &strides, 0)
                .unwrap(),
        )
    }

    fn call<'a>(&'a self, op: &'a Op) -> RawCall<'a> {
        let mut arguments = op.arguments();
        for (name, value) in self.line.split(' ').filter_map(|word| word.split_once(':')) {
            arguments = arguments.set(name, value);
        }
        for input in &self.inputs {
            arguments = match &*input.name {
                "" => arguments.raw_cotangent(0, self.view(input)),
                name => arguments.raw_tensor(name, self.view(input)),
            };
        }
        let floats = self.inputs.iter().filter(|input| input.ids.is_none());
        let mut names: Vec<&str> = floats.map(|input| &*input.name).collect();
        match names.pop_if(|name| name.is_empty()) {
            Some(_) => arguments.raw_gradients(&names).unwrap(),
            None => arguments.raw_call().unwrap(),
        }
    }

    /// The results, which must leave the gaps in their memory alone.
    fn run(&self, op: &Op, options: Options) -> Result<Vec<Vec<f64>>> {
        const UNTOUCHED: f32 = -12345.0;
        let mut call = self.call(op);
        call.options = options;
        let mut outputs = Vec::new();
        for output in call.output_types()? {
            let (strides, span) = spaced(&output.shape, self.gap);
            let memory = Tensor::from_slice(&self.device, &vec![UNTOUCHED; span], &[span])?;
            outputs.push((memory, output.shape, strides));
        }
        let views = (outputs.iter_mut()).map(|(memory, shape, strides)| {
            Ok(memory.view_mut().as_strided(shape, strides, 0)?.into_raw())
        });
        call.run_into(&mut views.collect::<Result<Vec<_>>>()?, false)?;
        let read = |(memory, shape, strides): &(Tensor<f32>, Vec<usize>, Vec<usize>)| {
            let values = memory.view().as_strided(shape, strides, 0)?.to_vec()?;
            let written = memory.to_vec()?.into_iter().filter(|&x| x != UNTOUCHED);
            assert_eq!(written.count(), values.len(), "{}", self.line);
            Ok(values.into_iter().map(f64::from).collect())
        };
        outputs.iter().map(read).collect()
    }

    /// The results by the oracle, of the prepared program, and by its kernels in the interpreter.
    fn simulate(&self, op: &Op, options: Options) -> [Vec<Vec<f64>>; 2] {
        let mut call = self.call(op);
        call.options = options;
        let (bound, request, ints) = call.to_be_planned(None).unwrap();
        let arguments = Arguments {
            tensors: self
                .inputs
                .iter()
                .map(|input| input.values.clone())
                .collect(),
            ints,
            reals: Vec::new(),
        };
        let prepared = transform::prepare(bound).unwrap();
        let interpreted = plan::interpret(&prepared, &request, &arguments);
        let interpreted = interpreted.unwrap_or_else(|error| panic!("{}: {error}", self.name()));
        [oracle::run(&prepared, &arguments), interpreted].map(|outcome| {
            assert_eq!(outcome.faults, [""; 0], "{}", self.name());
            crate::subject::reals(&outcome.outputs)
        })
    }

    fn name(&self) -> String {
        format!(
            "{} ({} tensors, gaps of {})",
            self.line,
            self.inputs.len(),
            self.gap
        )
    }

    #[track_caller]
    fn assert_close(&self, by: &str, found: &[Vec<f64>], expected: &[Vec<f64>]) {
        let name = self.name();
        assert!(
            found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)),
            "{name}"
        );
        for (output, (found, expected)) in found.iter().zip(expected).enumerate() {
            let largest = expected.iter().fold(1.0, |most: f64, x| most.max(x.abs()));
            for (at, (x, y)) in found.iter().zip(expected).enumerate() {
                assert!(
                    (x - y).abs() <= 2e-5 * largest || x.to_bits() == y.to_bits(),
                    "{name}, {by}: element {at} of result {output} is {x}, not {y}"
                );
            }
        }
    }
}

/// Runs `check` on the op of a line, forward and backward, given the results without `dynamic`.
fn compare(line: String, device: &Device, gap: usize, check: impl Fn(&Case, &Op, &[Vec<f64>])) {
    let (dynamic, fixed) = (dynamic(&line), fixed(&line));
    let mut case = Case::new(line.clone(), device, gap);
    let mut plain = Case::new(line, &Device::cpu(), 0);
    for _ in 0..2 {
        match plain.run(&fixed, Options::default()) {
            Ok(expected) => check(&case, &dynamic, &expected),
            Err(error) => {
                let found = case.run(&dynamic, Options::default()).unwrap_err();
                assert_eq!(found.to_string(), error.to_string());
            }
        }
        if !(plain.add_cotangent(&fixed) && case.add_cotangent(&dynamic)) {
            break;
        }
    }
}

fn by_running(case: &Case, op: &Op, expected: &[Vec<f64>]) {
    let found = case.run(op, Options::default());
    let found = found.unwrap_or_else(|error| panic!("{}: {error}", case.name()));
    case.assert_close("run", &found, expected);
}

fn by_simulating(options: Options) -> impl Fn(&Case, &Op, &[Vec<f64>]) {
    move |case, op, expected| {
        let [by_oracle, by_kernels] = case.simulate(op, options);
        case.assert_close("the oracle", &by_oracle, expected);
        case.assert_close(
            &format!("the kernels with {options:?}"),
            &by_kernels,
            expected,
        );
    }
}

#[test]
fn the_cpu_gives_what_it_gives_without_dynamic() {
    for line in LINES {
        for (at, length) in [0, 1, 2, 3, 16, 17, 48, 67, 300].into_iter().enumerate() {
            compare(line(length), &Device::cpu(), at % 2, by_running);
        }
    }
}

#[test]
fn so_do_the_kernels() {
    for line in LINES {
        for (length, gap) in [(5, 1), (37, 0), (48, 0)] {
            compare(
                line(length),
                &Device::cpu(),
                gap,
                by_simulating(Options::default()),
            );
        }
    }
}

/// Forward only. The data have few enough bits for TF32.
fn products(device: &Device, check: impl Fn(&Case, &Op, Options, &[Vec<f64>])) -> Result<()> {
    for line in [
        "linear x=70,72 w=72,72 bias=72",
        "linear x=144,72 w=40,72 bias=40",
        "scores q=3,64,40 k=139,40",
        "overlaps x=40,300 y=72,300",
        "leading x=40,300 y=72,300 count:280",
        "all_row_sums x=256,72 w=72,72 like=130",
        "shorter x=304,40 y=304,72",
    ] {
        let op = dynamic(line);
        let plain = Case::new(line.to_owned(), &Device::cpu(), 0);
        let expected = plain.run(&fixed(line), Options::default())?;
        let case = Case::new(line.to_owned(), device, 0);
        let mut call = plain.call(&op);
        (call.options.tf32, call.options.multiprocessors) = (true, Some(2));
        call.options.choice = Some(0);
        let mut choices = (0..call.plan(None)?.choices).rev().filter_map(|choice| {
            call.options.choice = Some(choice);
            let text = call.plan(None).unwrap().explanation;
            let is_repacked = line.starts_with("shorter") && text.contains(" first, ");
            (text.contains("streamed") && !is_repacked).then_some(call.options)
        });
        // The copy engine cannot end a factor that it reads in place at an expression of a length.
        let streamed = choices.next();
        assert_eq!(streamed.is_none(), line.starts_with("shorter"), "{line}");
        check(&case, &op, streamed.unwrap_or(call.options), &expected);
    }
    Ok(())
}

#[test]
fn so_do_streamed_products() -> Result<()> {
    products(&Device::cpu(), |case, op, options, expected| {
        by_simulating(options)(case, op, expected);
    })
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_products_end_at_their_lengths() -> Result<()> {
    products(&Device::cuda(0)?, |case, op, options, expected| {
        case.assert_close("run", &case.run(op, options).unwrap(), expected);
    })
}

/// Small inputs take the schedules of large ones when a candidate is asked for by rank.
#[test]
fn so_do_other_schedules() {
    let ranks = std::env::var("OPFORGE_TEST_SCHEDULES").map_or(2, |count| count.parse().unwrap());
    for (number, line) in LINES.into_iter().enumerate() {
        for rank in 0..ranks {
            let options = Options {
                choice: Some(rank * 7 + number % 7),
                multiprocessors: Some(1),
                ..Options::default()
            };
            compare(
                line([80, 71][rank % 2]),
                &Device::cpu(),
                0,
                by_simulating(options),
            );
        }
    }
}

/// Each is long enough to be tiled, or to be cut into parts.
const LONG_LINES: [&str; 9] = [
    "experts x=139,64 w=7,32,64 ids=139",
    "linear x=80,64 w=48,64 bias=48",
    "linear x=67,64 w=48,64 bias=48",
    "filter x=16,131 w=32,16,3",
    "padded x=8,18,23 w=16,8,3,3",
    "attention q=1,80,32 k=1,80,32 v=1,80,32 causal:true",
    "attention q=1,67,32 k=1,75,32 v=1,75,32 causal:false",
    "overlap x=48,37 w=48,160",
    "softmax x=1,33001",
];

#[test]
fn so_do_products_and_sums_in_parts() {
    for line in LONG_LINES {
        compare(line.into(), &Device::cpu(), 0, by_running);
        compare(
            line.into(),
            &Device::cpu(),
            0,
            by_simulating(Options::default()),
        );
    }
}

#[test]
fn so_do_chains() -> Result<()> {
    let lines = [
        "attention q=2,67,8 k=1,139,8 v=1,139,8 causal:true",
        "attention q=1,48,16 k=1,80,16 v=1,80,16 causal:false",
        "decode q=2,8 k=2,300,8 v=2,300,8 len:131",
        "from_ids q=139,8 k=139,8 ids=139",
    ];
    for (turn, line) in lines.into_iter().enumerate() {
        let options = Options {
            choice: Some(turn),
            multiprocessors: Some([1, 16][turn % 2]),
            ..Options::default()
        };
        let (case, op) = (Case::new(line.into(), &Device::cpu(), 0), dynamic(line));
        let mut call = case.call(&op);
        call.options = options;
        assert!(
            call.plan(None)?.explanation.contains("never stored"),
            "{line}"
        );
        compare(
            line.into(),
            &Device::cpu(),
            turn % 2,
            by_simulating(options),
        );
    }
    for line in [
        lines[3],
        "attention q=2,301,8 k=1,1101,8 v=1,1101,8 causal:true",
    ] {
        compare(line.into(), &Device::cpu(), 1, by_running);
    }
    Ok(())
}

#[test]
fn a_loop_under_two_lengths_ends_at_the_longer() {
    let line = "two_ends x=1,16384,2 a=9001 b=15001";
    let (case, op) = (Case::new(line.into(), &Device::cpu(), 0), dynamic(line));
    let mut options = (0..40).map(|rank| Options {
        choice: Some(rank),
        multiprocessors: Some(1),
        ..Options::default()
    });
    let looping = options.find(|&options| {
        let mut call = case.call(&op);
        call.options = options;
        let source = &call.plan(None).unwrap().launches[0].source;
        source.contains("for (") && source.contains(" = max(")
    });
    compare(
        line.into(),
        &Device::cpu(),
        0,
        by_simulating(looping.unwrap()),
    );
}

#[test]
#[ignore = "needs a GPU"]
fn gpu_gives_what_the_cpu_gives_without_dynamic() -> Result<()> {
    let device = Device::cuda(0)?;
    for line in LINES {
        for (length, gap) in [(7, 1), (1031, 0), (1552, 0)] {
            compare(line(length), &device, gap, by_running);
        }
    }
    for line in LONG_LINES {
        compare(line.into(), &device, 0, by_running);
    }
    Ok(())
}

/// The second call of each pair finds the program of the first.
#[test]
fn a_wrong_call_is_refused_as_it_is_without_dynamic() {
    for [good, bad] in [
        ["scaled x=40 y=40", "scaled x=41 y=40"],
        ["linear x=40,8 w=4,8 bias=4", "linear x=41,9 w=4,8 bias=4"],
        [
            "window x=40,2 start:3 len:37",
            "window x=41,2 start:5 len:37",
        ],
        ["ahead x=40 y=42", "ahead x=42 y=42"],
        [
            "decode q=1,2 k=1,40,2 v=1,40,2 len:40",
            "decode q=1,2 k=1,40,2 v=1,40,2 len:41",
        ],
        ["filter x=1,9 w=1,1,7", "filter x=1,5 w=1,1,7"],
        ["triples x=120", "triples x=121"],
    ] {
        let [good, bad] = [good, bad].map(|line| Case::new(line.into(), &Device::cpu(), 0));
        let (dynamic, fixed) = (dynamic(&good.line), fixed(&good.line));
        good.run(&dynamic, Options::default()).unwrap();
        let expected = bad.run(&fixed, Options::default()).unwrap_err();
        assert_eq!(
            bad.call(&dynamic).output_types().unwrap_err().to_string(),
            expected.to_string()
        );
    }
}

#[test]
fn an_index_past_a_long_tensor_is_refused_with_the_numbers() {
    let case = Case::new("ahead x=70001 y=70001".into(), &Device::cpu(), 0);
    assert_eq!(
        case.call(&dynamic(&case.line))
            .compile()
            .unwrap_err()
            .to_string(),
        "ahead: an index into axis 0 of `y` is out of range 0..70001 (L = 70001)"
    );
}

#[test]
fn a_size_that_picks_between_tensors_is_baked_in() -> Result<()> {
    for length in [39, 40] {
        compare(
            format!("by_parity x={length}"),
            &Device::cpu(),
            0,
            by_running,
        );
    }
    let case = Case::new("by_parity x=40".into(), &Device::cpu(), 0);
    let explanation = case.call(&dynamic(&case.line)).plan(None)?.explanation;
    assert!(explanation.contains("`L` is baked in"), "{explanation}");
    Ok(())
}

#[test]
fn an_axis_of_one_may_have_any_stride() -> Result<()> {
    #[op(dynamic(L))]
    fn steps(x: [f32; [L, D]]) -> [f32; [L - 1, 1, D]] {
        |t, o, d| x[[t + 1, d]] - x[[t, d]]
    }
    let x = Tensor::from_slice(&Device::cpu(), &[0.0, 0.0, 0.0, 1.0, 2.0, 3.0], &[2, 3])?;
    for strides in [[0, 0, 1], [1, 1, 1], [2, 1, 1], [3, 2, 1], [1, 3, 1]] {
        let mut y = Tensor::zeros(&Device::cpu(), &[3])?;
        steps::call(&x).run_into(&mut y.view_mut().as_strided(&[1, 1, 3], &strides, 0)?)?;
        assert_eq!(y.to_vec()?, [1.0, 2.0, 3.0]);
    }
    Ok(())
}
