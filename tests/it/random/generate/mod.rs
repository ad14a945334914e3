//! Random ops over the whole language, each with its meaning. None faults, whatever its data.

mod callees;
mod integers;
mod reals;
mod reductions;
mod state;
mod tensors;

use std::collections::BTreeSet;

use opforge_codegen::DType;
use opforge_codegen::front::bind::TensorType;

use super::reference::{Bool, Elements, Int, Loop, Term};
use super::rng::Rng;

/// The values that `ids` holds, if its type has them.
pub const IDS: [i64; 2] = [-1, 9];

/// The most points that the loops around an expression may have, which keeps the tests quick.
const MOST_POINTS: i64 = 1200;

const INTEGERS: [DType; 7] = [
    DType::I8,
    DType::U8,
    DType::I16,
    DType::U16,
    DType::I32,
    DType::U32,
    DType::I64,
];

/// An op `f`. Its tensors are the floats `x` and `w`, the small integers `ids`, the integers `wide`
/// of any size, and perhaps the floats `bias`.
pub struct RandomOp {
    pub text: String,
    pub inputs: Vec<(String, TensorType)>,
    /// The other arguments that are given, by name.
    pub scalars: Vec<(String, String)>,
    pub stages: Vec<Term<Elements>>,
    pub outputs: Vec<(Term<Elements>, TensorType)>,
    pub working_type: DType,
    pub vars: usize,
}

/// An input or a named stage.
#[derive(Clone)]
struct Tensor {
    name: String,
    /// Its place in `State::tensors`.
    slot: usize,
    shape: Vec<Int>,
    /// Its element type, as the op spells it.
    elem: String,
    dtype: DType,
    /// Those of its elements, if they are integers.
    bounds: [i64; 2],
}

impl Tensor {
    fn ty(&self) -> TensorType {
        let shape = self.shape.iter().map(|size| size.low as usize).collect();
        TensorType {
            dtype: self.dtype,
            shape,
        }
    }

    fn declared(&self) -> String {
        format!("[{}; [{}]]", self.elem, list(&self.shape))
    }
}

/// Where an expression stands.
#[derive(Clone)]
struct Place {
    /// The variables that it may mention, each with about how many values it takes.
    vars: Vec<(Int, i64)>,
    /// How often the reference evaluates it at each of their points.
    repeats: i64,
}

impl Place {
    fn points(&self) -> i64 {
        self.repeats * self.vars.iter().map(|var| var.1).product::<i64>()
    }

    /// The same place, for an expression that mentions only `vars`.
    fn seeing(&self, vars: Vec<(Int, i64)>) -> Place {
        let seen: i64 = vars.iter().map(|var| var.1).product();
        Place {
            vars,
            repeats: (self.points() / seen).max(1),
        }
    }

    fn ints(&self) -> Vec<Int> {
        self.vars.iter().map(|var| var.0.clone()).collect()
    }

    fn of(loops: &[Loop]) -> Place {
        let vars = loops.iter().filter(|each| each.end.high > 1);
        let vars = vars.map(|each| (each.var(), each.end.high));
        Place {
            vars: vars.collect(),
            repeats: 1,
        }
    }
}

fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items = items.into_iter().map(|item| item.to_string());
    items.collect::<Vec<_>>().join(", ")
}

struct Writer<'a> {
    rng: &'a mut Rng,
    working_type: DType,
    tensors: Vec<Tensor>,
    /// The floats that no value has read yet. Reading them first keeps every stage in use.
    unread: Vec<Tensor>,
    /// The items that stand before the op.
    items: BTreeSet<&'static str>,
    params: Vec<String>,
    scalars: Vec<(String, String)>,
    dynamic: Vec<String>,
    statements: String,
    stages: Vec<Term<Elements>>,
    names: usize,
}

/// `x` and the first result have the type `dtype`, and so has `w` as a rule.
pub fn random_op(rng: &mut Rng, dtype: DType, has_state: bool) -> RandomOp {
    let other = match rng.one_in(6) {
        true => rng.pick(&[DType::F16, DType::BF16, DType::F32, DType::F64]),
        false => dtype,
    };
    let is_wide = [dtype, other].contains(&DType::F64);
    let mut writer = Writer {
        rng,
        working_type: if is_wide { DType::F64 } else { DType::F32 },
        tensors: Vec::new(),
        unread: Vec::new(),
        items: BTreeSet::new(),
        params: Vec::new(),
        scalars: Vec::new(),
        dynamic: Vec::new(),
        statements: String::new(),
        stages: Vec::new(),
        names: 0,
    };
    let inputs = writer.inputs(dtype, other);
    for _ in 0..writer.rng.pick(&[0, 0, 1, 1, 2]) {
        match has_state && writer.rng.one_in(2) {
            true => writer.stateful_stage(),
            false => writer.stage(),
        }
    }
    if has_state {
        writer.stateful_stage();
    }
    let outputs = writer.outputs();
    let tuple = |items: Vec<String>| match &items[..] {
        [only] => only.clone(),
        _ => format!("({})", list(items)),
    };
    let text = format!(
        "{}#[op{}]\nfn f<T: Float, U: Float, I: Int, J: Int>({}) -> {} {{\n{}    {}\n}}\n",
        String::from_iter(writer.items.iter().map(|item| format!("{item}\n"))),
        match writer.dynamic.is_empty() {
            true => String::new(),
            false => format!("(dynamic({}))", list(&writer.dynamic)),
        },
        list(&writer.params),
        tuple(outputs.iter().map(|output| output.1.declared()).collect()),
        writer.statements,
        tuple(outputs.iter().map(|output| output.0.to_string()).collect()),
    );
    let outputs = outputs
        .into_iter()
        .map(|(term, tensor)| (term, tensor.ty()));
    RandomOp {
        text,
        inputs,
        scalars: writer.scalars,
        stages: writer.stages,
        outputs: outputs.collect(),
        working_type: writer.working_type,
        vars: writer.names + 1,
    }
}

impl Writer<'_> {
    fn inputs(&mut self, dtype: DType, other: DType) -> Vec<(String, TensorType)> {
        let ids = self.rng.pick(&INTEGERS);
        let wide = self.rng.pick(&[&INTEGERS[..], &[DType::I64; 3]].concat());
        let shapes = [self.sizes(), self.sizes()];
        let mut inputs = vec![
            ("x", "T", dtype, shapes[0].clone()),
            ("w", "U", other, self.rng.pick(&shapes)),
            ("ids", "I", ids, vec![self.rng.pick(&[5, 24, 150, 400])]),
            ("wide", "J", wide, vec![self.rng.pick(&[16, 37, 96])]),
        ];
        if self.rng.one_in(4) {
            inputs.push(("bias", "T", dtype, vec![self.rng.pick(&[3, 8, 12])]));
        }
        for (name, elem, dtype, sizes) in inputs {
            let named = |(axis, &size): (usize, &i64)| {
                Int::from(size).spelt(format!("{}{axis}", name.to_uppercase()))
            };
            let tensor = Tensor {
                name: name.into(),
                slot: self.tensors.len(),
                shape: sizes.iter().enumerate().map(named).collect(),
                elem: elem.into(),
                dtype,
                bounds: if name == "ids" {
                    IDS
                } else {
                    super::reference::limits(dtype)
                },
            };
            self.params.push(format!("{name}: {}", tensor.declared()));
            self.tensors.push(tensor);
        }
        self.params.truncate(4);
        self.params.push("bias: Option<[T; [BIAS0]]>".into());
        self.unread = self.tensors[..2].to_vec();
        if self.rng.one_in(8) {
            self.dynamic.push("X0".into());
        }
        let typed = self
            .tensors
            .iter()
            .map(|tensor| (tensor.name.clone(), tensor.ty()));
        typed.collect()
    }

    fn sizes(&mut self) -> Vec<i64> {
        let sizes: &[&[i64]] = match self.rng.int(1, 7) {
            1 | 2 => &[&[7, 16, 33, 96, 200]],
            3 | 4 => &[&[1, 2, 3, 6, 8], &[2, 5, 8, 12, 24, 37]],
            5 | 6 => &[&[1, 2, 3], &[2, 4, 5, 6], &[1, 3, 8, 9, 16]],
            _ => &[&[1, 2], &[2, 3], &[3, 4, 5], &[4, 7]],
        };
        sizes.iter().map(|sizes| self.rng.pick(sizes)).collect()
    }

    fn new_name(&mut self) -> usize {
        self.names += 1;
        self.names
    }

    fn new_loop(&mut self, start: impl Into<Int>, end: impl Into<Int>) -> Loop {
        Loop {
            slot: self.new_name(),
            start: start.into(),
            end: end.into(),
        }
    }

    /// Adds a parameter to the signature, and gives its name.
    fn parameter(&mut self, ty: &str, value: Option<impl ToString>) -> String {
        let name = format!("p{}", self.new_name());
        self.params.push(format!("{name}: {ty}"));
        self.scalars
            .extend(value.map(|value| (name.clone(), value.to_string())));
        name
    }

    /// A condition that only the arguments decide.
    fn setting(&mut self) -> Bool {
        let holds = self.rng.one_in(2);
        let text = match self.rng.int(0, 3) {
            0 => self.parameter("bool", Some(holds)),
            1 => format!(
                "{}.is_some()",
                self.parameter("Option<i64>", holds.then_some(1))
            ),
            2 => format!(
                "{}.is_none()",
                self.parameter("Option<usize>", (!holds).then_some(1))
            ),
            _ => {
                self.items.insert("enum Mode { Near, Far }");
                let mode = self.parameter("Mode", Some(if holds { "Far" } else { "Near" }));
                format!("(match {mode} {{ Mode::Near => false, Mode::Far => true }})")
            }
        };
        Term::new(text, move |_| holds)
    }
}
