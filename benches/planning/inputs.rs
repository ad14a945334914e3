//! Ops that are hard to plan, each at any size. The tests use them too.

use opforge::__private::codegen::front::bind::{Arg, Binding, TensorType, Vjp, bind};
use opforge::__private::codegen::front::syntax::parse_file;
use opforge::__private::codegen::ir::{Program, Source};
use opforge::__private::codegen::plan::{Layout, Plan, Request, Target, plan};
use opforge::__private::codegen::{DType, transform};
use opforge::__private::runtime::cpu;

/// `fn f(params) -> [f32; shape] { body }`, and how often it is differentiated by its first tensor.
pub struct Input {
    params: Vec<(&'static str, DType, Vec<usize>)>,
    shape: Vec<usize>,
    body: String,
    order: usize,
}

impl Input {
    /// The gradient of an op that takes `x`.
    pub fn new(x: &[usize], shape: &[usize], body: impl Into<String>) -> Input {
        Input {
            params: vec![("x", DType::F32, x.to_vec())],
            shape: shape.to_vec(),
            body: body.into(),
            order: 1,
        }
    }

    pub fn with(mut self, name: &'static str, dtype: DType, shape: &[usize]) -> Input {
        self.params.push((name, dtype, shape.to_vec()));
        self
    }

    pub fn order(self, order: usize) -> Input {
        Input { order, ..self }
    }

    pub fn bind(&self) -> Result<Program, String> {
        let declare = |(name, dtype, shape): &(_, _, _)| format!("{name}: [{dtype}; {shape:?}], ");
        let declared: String = self.params.iter().map(declare).collect();
        let Input { shape, body, .. } = self;
        let text = format!("#[op] fn f({declared}) -> [f32; {shape:?}] {{ {body} }}");
        let typed = |dtype, shape: &Vec<usize>| TensorType {
            dtype,
            shape: shape.clone(),
        };
        let step = |step: usize| {
            let result = if step == 0 { shape } else { &self.params[0].2 };
            Vjp {
                cotangents: vec![Some(typed(DType::F32, result))],
                inputs: vec![0],
            }
        };
        let args = self.params.iter();
        let binding = Binding {
            dtypes: Vec::new(),
            args: args
                .map(|param| Arg::Tensor(typed(param.1, &param.2)))
                .collect(),
            vjps: (0..self.order).map(step).collect(),
            ..Binding::default()
        };
        let decls = parse_file(&text).map_err(|error| error.to_string())?;
        bind(&decls[0], &binding).map_err(|error| error.to_string())
    }

    pub fn prepare(&self) -> Result<Program, String> {
        transform::prepare(self.bind()?).map_err(|error| error.to_string())
    }
}

/// Those of the inputs, and those of the outputs.
fn layouts(program: &Program) -> [Vec<Layout>; 2] {
    let graph = &program.graph;
    // The op's own inputs are its first tensors, and cotangents come later, in order.
    let inputs = graph.tensor_ids();
    let inputs = inputs.filter(|&id| matches!(graph.tensor(id).source, Source::Input(_)));
    let layout = |id| Layout::contiguous(&graph.tensor(id).shape);
    let outputs = program.outputs.iter().copied();
    [inputs.map(layout).collect(), outputs.map(layout).collect()]
}

pub fn plan_for_cpu(program: &Program) -> cpu::Executable {
    let [inputs, outputs] = layouts(program);
    let request = cpu::Request {
        inputs,
        outputs,
        accumulate: false,
    };
    cpu::Executable::new(program, &request)
}

pub fn plan_for_gpu(program: &Program) -> Result<Plan, String> {
    let [inputs, outputs] = layouts(program);
    let request = Request {
        target: Target::typical(90),
        inputs,
        outputs,
        accumulate: false,
        generic: false,
        tf32: false,
        choice: None,
    };
    plan(program, &request)
}

/// The gradient of `x[[index]]`, for `i` below `len`.
pub fn lookup(index: &str, targets: usize, len: usize) -> Input {
    Input::new(&[targets], &[len], format!("|i| x[[{index}]]"))
}

/// `count` named tensors, each defined from the one before, `t`.
pub fn chain(shape: [usize; 2], count: usize, stage: impl Fn(usize) -> String) -> Input {
    let name = |value: String| format!("let t: [f32; {shape:?}] = {value};");
    let stages: String = (0..count).map(stage).map(name).collect();
    Input::new(&shape, &shape, name("x".into()) + &stages + "t")
}

const BY_ROWS: &str = "|n, c| t[[n, c]] / sum(0..256, |k| t[[n, k]])";
const BY_COLUMNS: &str = "|n, c| t[[n, c]] / sum(0..64, |k| t[[k, c]])";
const SOFTMAX: &str = "|n, c| {
    let peak = max(0..256, |k| t[[n, k]]);
    (t[[n, c]] - peak).exp() / sum(0..256, |k| (t[[n, k]] - peak).exp())
}";

pub fn normalising(stages: usize) -> Input {
    chain([64, 256], stages, |_| BY_ROWS.into())
}

pub fn sinkhorn(stages: usize) -> Input {
    chain([64, 256], stages, |at| [BY_ROWS, BY_COLUMNS][at % 2].into())
}

pub fn softmaxes(stages: usize) -> Input {
    chain([64, 256], stages, |_| SOFTMAX.into())
}

pub fn residual(stages: usize) -> Input {
    let stage = "|n, c| t[[n, c]] + sum(0..256, |k| t[[n, k]] * w[[k, c]]).tanh()";
    chain([64, 256], stages, |_| stage.into()).with("w", DType::F32, &[256, 256])
}

pub fn stencil(stages: usize) -> Input {
    let stage = "|n, c| (t[[n, (c + 1) % 256]] * t[[(n - 1).max(0), c]] + t[[n, c]]).tanh()";
    chain([64, 256], stages, |_| stage.into())
}

/// Every stage reads `x` again, so its gradient has a part from each.
pub fn recurrence(stages: usize) -> Input {
    let stage = "|n, c| (x[[n, c]] * t[[n, 255 - c]] + x[[63 - n, c]]).sin()";
    chain([64, 256], stages, |_| stage.into())
}

pub fn else_ifs(arms: usize) -> Input {
    let arm = |at: usize| format!("if v < {at}.5 {{ v * {at}.25 }} else ");
    let arms: String = (0..arms).map(arm).collect();
    Input::new(
        &[4096],
        &[4096],
        format!("|i| {{ let v = x[[i]]; {arms} {{ v * v }} }}"),
    )
}

pub fn matches(arms: usize) -> Input {
    let arm = |at: usize| format!("{at} => (v * {at}.25).sin(),");
    let arms: String = (0..arms).map(arm).collect();
    let body = format!("|i| {{ let v = x[[i]]; match kind[[i]] {{ {arms} _ => v }} }}");
    Input::new(&[4096], &[4096], body).with("kind", DType::I32, &[4096])
}

/// The gradient of a sum of `term` over a range from data.
pub fn ragged(rows: usize, term: &str) -> Input {
    let body = format!("|i| sum(0..n[[i]], |t| {term})");
    Input::new(&[rows, 8], &[rows], body).with("n", DType::I64, &[rows])
}
