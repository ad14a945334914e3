//! Simplifying keeps values, and ranges contain them.

use opforge_codegen::DType;
use opforge_codegen::ir::{Comparison, Graph, Id, IntOp, Interval, Node, Value, Var};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

const VARS: usize = 3;

/// An integer expression as written, with no simplification.
#[derive(Clone, Debug)]
enum Int {
    Constant(i64),
    Var(usize),
    /// A launch-time integer, which may be anything.
    Argument,
    Op(IntOp, Box<Int>, Box<Int>),
    Wrap(DType, Box<Int>),
    Select(Box<Condition>, Box<Int>, Box<Int>),
}

#[derive(Clone, Debug)]
enum Condition {
    Compare(Comparison, Int, Int),
    Overflows(IntOp, Int, Int),
    Not(Box<Condition>),
    And(Box<Condition>, Box<Condition>),
    Or(Box<Condition>, Box<Condition>),
}

#[derive(Clone, Copy, Debug)]
struct Point {
    vars: [i64; VARS],
    argument: i64,
}

impl Int {
    fn at(&self, point: Point) -> i64 {
        match self {
            Int::Constant(value) => *value,
            Int::Var(var) => point.vars[*var],
            Int::Argument => point.argument,
            Int::Op(op, a, b) => op.apply(a.at(point), b.at(point)),
            Int::Wrap(dtype, x) => dtype.wrap(x.at(point)),
            Int::Select(condition, a, b) => if condition.at(point) { a } else { b }.at(point),
        }
    }

    fn build(&self, graph: &mut Graph, vars: &[Var]) -> Id {
        match self {
            Int::Constant(value) => graph.int(*value),
            Int::Var(var) => graph.var(vars[*var]),
            Int::Argument => graph.int_arg(0, Interval::FULL),
            Int::Op(op, a, b) => {
                let [a, b] = [a, b].map(|side| side.build(graph, vars));
                graph.int_op(*op, a, b)
            }
            Int::Wrap(dtype, x) => {
                let x = x.build(graph, vars);
                graph.wrap(*dtype, x)
            }
            Int::Select(condition, a, b) => {
                let condition = condition.build(graph, vars);
                let [a, b] = [a, b].map(|side| side.build(graph, vars));
                graph.select(condition, a, b)
            }
        }
    }
}

impl Condition {
    fn at(&self, point: Point) -> bool {
        match self {
            Condition::Compare(comparison, a, b) => comparison.apply(a.at(point), b.at(point)),
            Condition::Overflows(op, a, b) => op.overflows(a.at(point), b.at(point)),
            Condition::Not(inner) => !inner.at(point),
            Condition::And(a, b) => a.at(point) && b.at(point),
            Condition::Or(a, b) => a.at(point) || b.at(point),
        }
    }

    fn build(&self, graph: &mut Graph, vars: &[Var]) -> Id {
        match self {
            Condition::Compare(comparison, a, b) => {
                let [a, b] = [a, b].map(|side| side.build(graph, vars));
                graph.compare(*comparison, a, b)
            }
            Condition::Overflows(op, a, b) => {
                let [a, b] = [a, b].map(|side| side.build(graph, vars));
                graph.overflows(*op, a, b)
            }
            Condition::Not(inner) => {
                let inner = inner.build(graph, vars);
                graph.not(inner)
            }
            Condition::And(a, b) => {
                let sides = [a, b].map(|side| side.build(graph, vars));
                graph.all(sides)
            }
            Condition::Or(a, b) => {
                let sides = [a, b].map(|side| side.build(graph, vars));
                graph.any(sides)
            }
        }
    }
}

fn constant() -> impl Strategy<Value = i64> {
    let edges = [
        i64::MIN,
        i64::MIN + 1,
        -(1 << 62),
        -(1 << 31),
        1 << 32,
        1 << 62,
        i64::MAX - 1,
        i64::MAX,
    ];
    prop_oneof![
        6 => -9..13_i64,
        3 => select(vec![2, 3, 4, 6, 8, 12, 16, 24, 63, 255]),
        1 => select(edges.to_vec()),
    ]
}

fn any_op() -> impl Strategy<Value = IntOp> {
    use IntOp::*;
    select(vec![
        Add, Sub, Mul, Div, Mod, Min, Max, BitAnd, BitOr, BitXor, Shl, Shr, Pow,
    ])
}

fn condition(int: BoxedStrategy<Int>) -> impl Strategy<Value = Condition> {
    use Comparison::{Equal, Less, LessOrEqual};
    let right = prop_oneof![int.clone(), constant().prop_map(Int::Constant)];
    let compare = (select(vec![Less, LessOrEqual, Equal]), int.clone(), right);
    let leaf = prop_oneof![
        6 => compare.prop_map(|(comparison, a, b)| Condition::Compare(comparison, a, b)),
        1 => (any_op(), int.clone(), int).prop_map(|(op, a, b)| Condition::Overflows(op, a, b)),
    ];
    leaf.prop_recursive(2, 4, 2, |inner| {
        let pair = || {
            (
                inner.clone().prop_map(Box::new),
                inner.clone().prop_map(Box::new),
            )
        };
        prop_oneof![
            inner.clone().prop_map(|inner| Condition::Not(inner.into())),
            pair().prop_map(|(a, b)| Condition::And(a, b)),
            pair().prop_map(|(a, b)| Condition::Or(a, b)),
        ]
    })
}

/// Mostly the sums, quotients and remainders that indices are made of.
fn int() -> impl Strategy<Value = Int> {
    use IntOp::{Add, Div, Max, Min, Mod, Mul, Sub};
    let leaf = prop_oneof![
        8 => (0..VARS).prop_map(Int::Var),
        2 => constant().prop_map(Int::Constant),
        1 => Just(Int::Argument),
    ];
    leaf.prop_recursive(5, 48, 2, |inner| {
        let op = |(op, a, b): (IntOp, Int, Int)| Int::Op(op, a.into(), b.into());
        let by_constant = constant().prop_map(Int::Constant);
        let narrow = select(vec![DType::I8, DType::U8, DType::I32, DType::U32]);
        let branches = (condition(inner.clone()), inner.clone(), inner.clone());
        prop_oneof![
            8 => (select(vec![Add, Add, Add, Sub, Min, Max]), inner.clone(), inner.clone()).prop_map(op),
            12 => (select(vec![Add, Mul, Mul, Div, Mod]), inner.clone(), by_constant).prop_map(op),
            3 => (any_op(), inner.clone(), inner.clone()).prop_map(op),
            1 => (narrow, inner).prop_map(|(dtype, x)| Int::Wrap(dtype, x.into())),
            2 => branches.prop_map(|(c, a, b)| Int::Select(c.into(), a.into(), b.into())),
        ]
    })
}

/// The variables' extents, and points within them that favour the ends.
fn domain() -> impl Strategy<Value = ([i64; VARS], Vec<Point>)> {
    let extent = select(vec![1, 2, 3, 4, 6, 8, 100, 1 << 31, 1 << 62, i64::MAX]);
    prop::array::uniform(extent).prop_flat_map(|extents: [i64; VARS]| {
        let vars = extents
            .map(|extent| prop_oneof![Just(0), Just(extent - 1), 0..extent, 0..extent.min(30)]);
        let point = (vars, constant()).prop_map(|(vars, argument)| Point { vars, argument });
        (Just(extents), prop::collection::vec(point, 12))
    })
}

/// Checks the value of `root` at a point, and that every part of it is within its range.
fn check(
    graph: &Graph,
    vars: &[Var],
    root: Id,
    point: Point,
    expected: i64,
) -> Result<(), TestCaseError> {
    let order = graph.reachable(&[root]);
    let values = graph.evaluate(&order, |id| match graph.node(id) {
        Node::Var(var) => Value::Int(point.vars[vars.iter().position(|v| v == var).unwrap()]),
        _ => Value::Int(point.argument),
    });
    for (&id, value) in order.iter().zip(&values) {
        let range = graph.range(id);
        prop_assert!(
            range.contains(value.int()),
            "{} is {value:?}, outside {range:?}",
            graph.show(id)
        );
    }
    prop_assert_eq!(
        values[values.len() - 1].int(),
        expected,
        "{} at {:?}",
        graph.show(root),
        point
    );
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn integers_keep_their_values(expression in int(), (extents, points) in domain()) {
        let mut graph = Graph::new(DType::F32);
        let vars = extents.map(|extent| graph.new_var(extent));
        let root = expression.build(&mut graph, &vars);
        for point in points {
            check(&graph, &vars, root, point, expression.at(point))?;
        }
    }

    #[test]
    fn conditions_keep_their_values(expression in condition(int().boxed()), (extents, points) in domain()) {
        let mut graph = Graph::new(DType::F32);
        let vars = extents.map(|extent| graph.new_var(extent));
        let root = expression.build(&mut graph, &vars);
        for point in points {
            check(&graph, &vars, root, point, expression.at(point).into())?;
        }
    }

    /// As a schedule does when it splits an axis.
    #[test]
    fn substituting_keeps_values(expression in int(), inner in int(), (extents, points) in domain()) {
        let mut graph = Graph::new(DType::F32);
        let vars = extents.map(|extent| graph.new_var(extent));
        let inner = Int::Op(IntOp::Mod, inner.into(), Int::Constant(extents[0]).into());
        let [root, replacement] = [&expression, &inner].map(|int| int.build(&mut graph, &vars));
        let root = graph.substitute(root, &[(vars[0], replacement)]);
        for point in points {
            let mut moved = point;
            moved.vars[0] = inner.at(point);
            check(&graph, &vars, root, point, expression.at(moved))?;
        }
    }
}
