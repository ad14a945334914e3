//! Folds with a tuple state, built in the graph: the oracle against plain Rust, and the CPU path and
//! interpreted schedules against the oracle.

use opforge::__private::runtime::cpu;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{
    Combine, Comparison, Fold, Graph, Id, IntOp, Interval, Program, RealOp, ReduceOp, Rule, Source,
    TensorId, Type, Unary, Value, Var, Written,
};
use opforge_codegen::plan::{self, Layout, Request, Target};
use opforge_codegen::{DType, transform};

use crate::subject::reals;

/// Enough candidate schedules to take several forms.
const SAMPLED: usize = 3;

/// One row of the input `x`, and a variable that runs along it.
#[derive(Clone, Copy)]
struct Row {
    x: TensorId,
    row: Id,
    along: Var,
    count: Id,
}

impl Row {
    fn at(self, g: &mut Graph, column: Id) -> Id {
        g.load(self.x, &[self.row, column])
    }

    fn term(self, g: &mut Graph) -> Id {
        let column = g.var(self.along);
        self.at(g, column)
    }

    fn fold(self, g: &mut Graph, body: &[Id], written: Written) -> Vec<Id> {
        g.fold(Fold {
            over: Box::new([(self.along, self.count)]),
            body: body.into(),
            rule: Rule::Written(written),
        })
    }
}

/// A fold of a row, and the same in plain Rust.
struct Subject {
    dtype: DType,
    build: fn(&mut Graph, Row) -> Vec<Id>,
    reference: fn(&[f64]) -> Vec<f64>,
    element: fn(usize, usize) -> f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    /// An output for each component.
    Rows,
    /// Likewise, with the rows fastest in memory.
    Columns,
    /// Likewise, where each row is one term shorter than the next.
    Ragged,
    /// One output, which is the input plus all the components.
    Broadcast,
}

fn strided(strides: [usize; 2]) -> Layout {
    Layout {
        strides: strides.map(|stride| stride as i64).into(),
        ..Layout::contiguous(&[])
    }
}

fn real_states<const N: usize>(g: &mut Graph) -> [Id; N] {
    [(); N].map(|()| g.new_state(Type::Real, Interval::FULL))
}

/// A fold whose step combines the state with that of one term alone.
fn combining<const N: usize>(
    g: &mut Graph,
    row: Row,
    [first, alone]: [[Id; N]; 2],
    commutes: bool,
    combine: impl Fn(&mut Graph, [Id; N], [Id; N]) -> [Id; N],
) -> Vec<Id> {
    let new = |g: &mut Graph| first.map(|id| g.new_state(g.ty(id), Interval::new(0, 1 << 20)));
    let [state, earlier, later] = [new(g), new(g), new(g)];
    let (body, both) = (combine(g, state, alone), combine(g, earlier, later));
    let written = Written {
        state: state.into(),
        first: first.into(),
        combine: Some(Combine {
            earlier: earlier.into(),
            later: later.into(),
            both: both.into(),
            commutes,
        }),
    };
    row.fold(g, &body, written)
}

fn smooth(row: usize, column: usize) -> f64 {
    ((column * column + 7 * row) as f64).sin() * 3.0 + row as f64 / 8.0
}

/// The count, the mean, and the sum of squared deviations.
const MOMENTS: Subject = Subject {
    dtype: DType::F64,
    build: |g, row| {
        let (zero, none, one) = (g.real(0.0), g.int(0), g.int(1));
        let ends = [[none, zero, zero], [one, row.term(g), zero]];
        combining(g, row, ends, true, |g, [m, a, p], [n, b, q]| {
            let count = g.add(m, n);
            let divisor = g.with_constant(IntOp::Max, count, 1);
            let [m, n, divisor] = [m, n, divisor].map(|id| g.to_real(id));
            let gap = g.real_op(RealOp::Sub, b, a);
            let share = g.real_op(RealOp::Div, n, divisor);
            let shift = g.real_op(RealOp::Mul, gap, share);
            let weighted = g.real_op(RealOp::Mul, gap, m);
            let within = g.real_op(RealOp::Add, p, q);
            let mean = g.real_op(RealOp::Add, a, shift);
            [count, mean, g.mul_add(weighted, shift, within)]
        })
    },
    reference: |row| {
        let mean = row.iter().sum::<f64>() / row.len() as f64;
        let squares = row.iter().map(|x| (x - mean).powi(2)).sum();
        vec![row.len() as f64, mean, squares]
    },
    element: smooth,
};

/// The maximum, and the sum of the exponentials that it shifts.
const ONLINE_SOFTMAX: Subject = Subject {
    dtype: DType::F64,
    build: |g, row| {
        let [least, zero, one] = [f64::NEG_INFINITY, 0.0, 1.0].map(|x| g.real(x));
        let ends = [[least, zero], [row.term(g), one]];
        combining(g, row, ends, true, |g, a, b| {
            let peak = g.real_op(RealOp::Max, a[0], b[0]);
            let [a, b] = [a, b].map(|[own, sum]| {
                let gap = g.real_op(RealOp::Sub, own, peak);
                let factor = g.unary(Unary::Exp, gap);
                let rescaled = g.real_op(RealOp::Mul, sum, factor);
                let is_peak = g.compare(Comparison::Equal, own, peak);
                g.select(is_peak, sum, rescaled)
            });
            [peak, g.real_op(RealOp::Add, a, b)]
        })
    },
    reference: |row| {
        let peak = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        vec![peak, row.iter().map(|x| (x - peak).exp()).sum()]
    },
    element: |row, column| 800.0 + smooth(row, column),
};

/// `h ↦ a·h + x`, as a slope and an offset. Such maps compose, but not in any order.
const RECURRENCE: Subject = Subject {
    dtype: DType::F64,
    build: |g, row| {
        let (x, [zero, one, slope]) = (row.term(g), [0.0, 1.0, 0.9999].map(|x| g.real(x)));
        let ends = [[one, zero], [slope, x]];
        combining(g, row, ends, false, |g, [a, b], [c, d]| {
            [g.real_op(RealOp::Mul, a, c), g.mul_add(b, c, d)]
        })
    },
    reference: |row| {
        let last = row.iter().fold(0.0, |h, x| h * 0.9999 + x);
        vec![0.9999_f64.powi(row.len() as i32), last]
    },
    element: smooth,
};

/// Two reals that change places, and a cursor that the data moves and that an inner sum reads at.
const CURSOR: Subject = Subject {
    dtype: DType::F64,
    build: |g, row| {
        let ([a, b], cursor) = (real_states(g), g.new_state(Type::Int, Interval::new(0, 6)));
        let (x, tap) = (row.term(g), g.new_var(9));
        let tap_id = g.var(tap);
        let column = g.add(cursor, tap_id);
        let near = row.at(g, column);
        let window = g.reduce_all(ReduceOp::Sum, &[tap], near);
        let (half, zero) = (g.real(-0.5), g.real(0.0));
        let is_positive = g.compare(Comparison::Less, zero, x);
        let moved = [3, 1].map(|by| g.offset(cursor, by));
        let moved = g.select(is_positive, moved[0], moved[1]);
        let body = [g.mul_add(b, half, window), a, g.mod_by(moved, 7)];
        let start = g.int(2);
        let written = Written {
            state: [a, b, cursor].into(),
            first: [row.at(g, start), zero, start].into(),
            combine: None,
        };
        row.fold(g, &body, written)
    },
    reference: |row| {
        let (mut a, mut b, mut cursor) = (row[2], 0.0, 2);
        for &x in row {
            (a, b) = (row[cursor..][..9].iter().sum::<f64>() - 0.5 * b, a);
            cursor = (cursor + if x > 0.0 { 3 } else { 1 }) % 7;
        }
        vec![a, b, cursor as f64]
    },
    element: smooth,
};

/// Rows of zeros of both signs, of ties, of several NaNs, and of nothing but the identity.
const ARGMAX: Subject = Subject {
    dtype: DType::F32,
    build: |g, row| {
        let (value, place) = (row.term(g), g.var(row.along));
        (g.winner(ReduceOp::Max, &[(row.along, row.count)], value, place)).into()
    },
    reference: |row| {
        let peak = row.iter().copied().fold(f64::NEG_INFINITY, f64::max);
        let nan = row.iter().position(|x| x.is_nan());
        let place = nan.or(row.iter().position(|&x| x == peak)).unwrap();
        vec![row[place], place as f64]
    },
    element: |row, column| match (row % 4, (column * 7 + row) % 37) {
        (0, 30) => -0.0,
        (0, 31..) => 0.0,
        (0, _) => -1.0,
        (2, 35..) => f64::NAN,
        (3, _) => f64::NEG_INFINITY,
        _ => ((column + 5000) / 5003) as f64 + smooth(row, column).round(),
    },
};

/// The least of integers, with its place.
const ARGMIN: Subject = Subject {
    dtype: DType::F32,
    build: |g, row| {
        let (value, place) = (row.term(g), g.var(row.along));
        let value = g.to_int(value);
        (g.winner(ReduceOp::Min, &[(row.along, row.count)], value, place)).into()
    },
    reference: |row| {
        let least = row.iter().copied().fold(f64::INFINITY, f64::min);
        vec![least, row.iter().position(|&x| x == least).unwrap() as f64]
    },
    element: |row, column| (smooth(row, column) * 9.0).round() + 100.0,
};

impl Subject {
    fn program(&self, shape: [i64; 2], form: Form) -> Program {
        let mut graph = Graph::new(self.dtype);
        let g = &mut graph;
        let x = g.new_tensor("x", self.dtype, shape.into(), Source::Input(0));
        let [rows, columns, along] = [shape[0], shape[1], shape[1]].map(|size| g.new_var(size));
        let row = g.var(rows);
        let count = g.linear(&[(row, (form == Form::Ragged).into())], 0);
        let count = g.offset(count, shape[1] - g.range(count).high);
        let row = Row {
            x,
            row,
            along,
            count,
        };
        let mut values = (self.build)(g, row);
        for value in &mut values {
            if g.ty(*value) == Type::Int {
                *value = g.to_real(*value);
            }
        }
        let mut axes = vec![vec![rows]];
        if form == Form::Broadcast {
            axes.push(vec![columns]);
            let column = g.var(columns);
            let element = row.at(g, column);
            let add = |sum, &value: &Id| g.real_op(RealOp::Add, sum, value);
            values = vec![values.iter().fold(element, add)];
        }
        let output = |value| g.new_map("y", self.dtype, axes.clone(), value);
        let outputs = values.into_iter().map(output).collect();
        Program::new(graph, outputs)
    }

    fn expected(&self, rows: &[Vec<f64>], form: Form) -> Vec<Vec<f64>> {
        let state = |(at, row): (usize, &Vec<f64>)| match form {
            Form::Ragged => (self.reference)(&row[..row.len() + at + 1 - rows.len()]),
            _ => (self.reference)(row),
        };
        let states: Vec<Vec<f64>> = rows.iter().enumerate().map(state).collect();
        if form == Form::Broadcast {
            let shifted = |(row, state): (&Vec<f64>, &Vec<f64>)| {
                Vec::from_iter(row.iter().map(|x| x + state.iter().sum::<f64>()))
            };
            return vec![rows.iter().zip(&states).flat_map(shifted).collect()];
        }
        let component = |at: usize| states.iter().map(|state| state[at]).collect();
        (0..states[0].len()).map(component).collect()
    }

    /// Some schedule that is run must be explained with the words `seen`.
    fn check(&self, shape: [usize; 2], form: Form, seen: &str) {
        let row = |row| Vec::from_iter((0..shape[1]).map(|column| (self.element)(row, column)));
        let rows: Vec<Vec<f64>> = (0..shape[0]).map(row).collect();
        let expected = self.expected(&rows, form);
        let agrees = |found: Vec<Vec<f64>>, who: &str| {
            assert!(found.iter().map(Vec::len).eq(expected.iter().map(Vec::len)));
            for (found, expected) in found.concat().into_iter().zip(expected.concat()) {
                let same = found.to_bits() == expected.to_bits();
                let near = expected != 0.0 && (found / expected - 1.0).abs() < 1e-9;
                let nan = found.is_nan() && expected.is_nan();
                assert!(same || near || nan, "{found}, not {expected}: {who}");
            }
        };
        let program = self.program(shape.map(|size| size as i64), form);
        let arguments = Arguments {
            tensors: vec![rows.concat().into_iter().map(Value::Real).collect()],
            ..Arguments::default()
        };
        assert_eq!(program.verify(), Ok(()));
        let outcome = oracle::run(&program, &arguments);
        agrees(reals(&outcome.outputs), &program.to_string());

        let program = transform::prepare(program).unwrap();
        let strides = match form {
            Form::Columns => [1, shape[0]],
            _ => [shape[1], 1],
        };
        agrees(self.on_cpu(&program, &rows, strides), "the CPU");

        let layout = |&output: &TensorId| Layout::contiguous(&program.graph.tensor(output).shape);
        let request = |choice| Request {
            target: Target {
                multiprocessors: 2,
                ..Target::typical(90)
            },
            inputs: vec![strided(strides)],
            outputs: program.outputs.iter().map(layout).collect(),
            accumulate: false,
            generic: false,
            tf32: false,
            choice,
        };
        let planned = |choice| plan::plan(&program, &request(choice)).unwrap();
        let choices = planned(Some(0)).choices;
        let mut all = [None].into_iter().chain((0..choices).rev().map(Some));
        let wanted = all.find(|&choice| planned(choice).explanation.contains(seen));
        let wanted = wanted.unwrap_or_else(|| panic!("no {seen:?}: {}", planned(None).explanation));
        let others = (0..choices).step_by(choices.div_ceil(SAMPLED).max(1));
        let is_small = shape[0] * shape[1] < 20_000;
        for choice in others.filter(|_| is_small).map(Some).chain([wanted]) {
            let explanation = planned(choice).explanation;
            let outcome = plan::interpret(&program, &request(choice), &arguments);
            let outcome = outcome.unwrap_or_else(|error| panic!("{explanation}{error}"));
            agrees(reals(&outcome.outputs), &explanation);
        }
    }

    fn on_cpu(&self, program: &Program, rows: &[Vec<f64>], strides: [usize; 2]) -> Vec<Vec<f64>> {
        let size = self.dtype.size();
        let words = |elements: usize| vec![0_u64; (elements * size).div_ceil(8)];
        let mut input = words(rows.len() * rows[0].len());
        for (row, values) in rows.iter().enumerate() {
            for (column, &value) in values.iter().enumerate() {
                let at = row * strides[0] + column * strides[1];
                match self.dtype {
                    DType::F32 => bytemuck::cast_slice_mut(&mut input)[at] = value as f32,
                    _ => input[at] = value.to_bits(),
                }
            }
        }
        let tensors = Vec::from_iter(program.outputs.iter().map(|&id| program.graph.tensor(id)));
        let request = cpu::Request {
            inputs: vec![strided(strides)],
            outputs: Vec::from_iter(tensors.iter().map(|y| Layout::contiguous(&y.shape))),
            accumulate: false,
        };
        let elements = tensors[0].elements() as usize;
        let mut outputs = vec![words(elements); tensors.len()];
        let mut written = Vec::from_iter(outputs.iter_mut().map(|y| bytemuck::cast_slice_mut(y)));
        let executable = cpu::Executable::new(program, &request);
        (executable.run(&[bytemuck::cast_slice(&input)], &mut written, &[], &[])).unwrap();
        let element = |words: &[u64], at: usize| match self.dtype {
            DType::F32 => bytemuck::cast_slice::<_, f32>(words)[at].into(),
            _ => f64::from_bits(words[at]),
        };
        let read = |words: &Vec<u64>| (0..elements).map(|at| element(words, at)).collect();
        outputs.iter().map(read).collect()
    }
}

/// Each way in which terms are shared out, for a fold that takes them in any order.
macro_rules! in_any_order {
    ($($name:ident: $subject:expr,)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn in_a_thread() {
                $subject.check([37, 21], Form::Rows, "");
            }

            #[test]
            fn across_lanes_and_warps() {
                $subject.check([4, 1031], Form::Rows, "Teams of");
                $subject.check([5, 70], Form::Ragged, "Teams of");
                $subject.check([12, 150], Form::Columns, "(8 abreast");
                $subject.check([5, 72], Form::Broadcast, "on chip");
            }

            #[test]
            fn in_parts() {
                $subject.check([1, 33_001], Form::Rows, "parts of");
            }
        }
    )*};
}

in_any_order! {
    moments: MOMENTS,
    online_softmax: ONLINE_SOFTMAX,
    argmax: ARGMAX,
    argmin: ARGMIN,
}

#[test]
fn a_tuple_crosses_the_blocks_of_a_cluster() {
    ONLINE_SOFTMAX.check([1, 41_000], Form::Broadcast, "clusters of");
}

#[test]
fn a_fold_that_does_not_commute_keeps_its_order() {
    RECURRENCE.check([3, 200], Form::Ragged, "");
    RECURRENCE.check([2, 10_001], Form::Rows, "");
}

#[test]
fn a_fold_with_no_combine_runs_in_order() {
    CURSOR.check([37, 16], Form::Rows, "");
    CURSOR.check([5, 131], Form::Ragged, "");
    CURSOR.check([3, 200], Form::Broadcast, "");
}

#[test]
fn a_combine_that_reads_a_tensor_is_refused() {
    let subject = Subject {
        build: |g, row| {
            let (zero, x) = (g.real(0.0), row.term(g));
            combining(g, row, [[zero], [x]], true, |g, [a], [b]| {
                [g.mul_add(a, x, b)]
            })
        },
        ..RECURRENCE
    };
    let error = subject.program([2, 9], Form::Rows).verify().unwrap_err();
    assert!(error.starts_with("ill-typed: "), "{error}");
}
