//! The forms that the passes give, and the rules of differentiation that random ops rarely meet.

use opforge_codegen::DType;
use opforge_codegen::front::bind::{Arg, Binding, TensorType, Vjp, bind};
use opforge_codegen::front::syntax;
use opforge_codegen::ir::oracle::{self, Arguments};
use opforge_codegen::ir::{Fold, IntOp, Node, Program, ReduceOp, Source, Value};
use opforge_codegen::transform::{self, contraction};

/// The derivative of this order of `fn f(params) -> [f32; shape] { body }`, with respect to the
/// first parameter. Each parameter is `name: [dtype; [sizes]]`, with literal sizes.
fn bound(params: &[(&str, DType, &[usize])], shape: &[usize], body: &str, order: usize) -> Program {
    let declare =
        |(name, dtype, shape): &(&str, DType, &[usize])| format!("{name}: [{dtype}; {shape:?}], ");
    let declared: String = params.iter().map(declare).collect();
    let text = format!("#[op] pub fn f({declared}) -> [f32; {shape:?}] {{ {body} }}");
    let typed = |dtype, shape: &[usize]| TensorType {
        dtype,
        shape: shape.to_vec(),
    };
    let step = |step: usize| Vjp {
        cotangents: vec![Some(typed(
            F32,
            if step == 0 { shape } else { params[0].2 },
        ))],
        inputs: vec![0],
    };
    let binding = Binding {
        dtypes: Vec::new(),
        args: params
            .iter()
            .map(|param| Arg::Tensor(typed(param.1, param.2)))
            .collect(),
        vjps: (0..order).map(step).collect(),
        ..Binding::default()
    };
    bind(&syntax::parse_file(&text).unwrap()[0], &binding).unwrap()
}

fn prepared(
    params: &[(&str, DType, &[usize])],
    shape: &[usize],
    body: &str,
    order: usize,
) -> Program {
    transform::prepare(bound(params, shape, body, order)).unwrap()
}

const F32: DType = DType::F32;

fn nodes(program: &Program) -> Vec<&Node> {
    let graph = &program.graph;
    let roots = program.live_tensors().into_iter();
    let roots: Vec<_> = roots
        .flat_map(|id| graph.tensor(id).source.roots())
        .collect();
    graph
        .reachable(&roots)
        .into_iter()
        .map(|id| graph.node(id))
        .collect()
}

fn reductions(program: &Program) -> Vec<&Fold> {
    let reductions = nodes(program).into_iter().filter_map(|node| match node {
        Node::Fold(fold, _) => Some(&**fold),
        _ => None,
    });
    reductions.collect()
}

/// The most terms of each reduction.
fn terms(program: &Program) -> Vec<i64> {
    let most = |reduce: &Fold| {
        let counts = reduce.over.iter();
        counts
            .map(|&(_, count)| program.graph.range(count).high)
            .product()
    };
    reductions(program).into_iter().map(most).collect()
}

/// The number of elements of each map.
fn maps(program: &Program) -> Vec<i64> {
    let tensors = program
        .live_tensors()
        .into_iter()
        .map(|id| program.graph.tensor(id));
    let maps = tensors.filter(|tensor| matches!(tensor.source, Source::Map { .. }));
    maps.map(|tensor| tensor.elements()).collect()
}

fn sorted_counts(program: &Program) -> Vec<i64> {
    let tensors = program
        .live_tensors()
        .into_iter()
        .map(|id| program.graph.tensor(id));
    let orders = tensors.filter(|tensor| matches!(tensor.source, Source::SortOrder { .. }));
    orders.map(|tensor| tensor.elements()).collect()
}

fn looks_up_an_address(program: &Program) -> bool {
    nodes(program).into_iter().any(|node| match node {
        Node::Load(_, index) => index.iter().any(|&at| program.graph.reads_data(at)),
        _ => false,
    })
}

fn run(program: &Program, tensors: &[&[f64]]) -> Vec<f64> {
    let values = |tensor: &&[f64]| tensor.iter().copied().map(Value::Real).collect();
    let arguments = Arguments {
        tensors: tensors.iter().map(values).collect(),
        ..Arguments::default()
    };
    let outcome = oracle::run(program, &arguments);
    assert_eq!(outcome.faults, [""; 0]);
    outcome.outputs[0]
        .iter()
        .map(|value| value.real())
        .collect()
}

#[test]
fn the_gradient_of_im2col_solves_the_stride() {
    let body = "let (K, O) = (7, 16);
        |(i, j): (K, K), (y, x): (O, O)| img.get([2 * y + i - 3, 2 * x + j - 3]).unwrap_or(0.0)";
    let program = prepared(&[("img", F32, &[32, 32])], &[49, 256], body, 1);
    assert_eq!((maps(&program), terms(&program)), (vec![1024], vec![4 * 4]));
    let window = &reductions(&program)[0].over;
    for node in nodes(&program) {
        if let &Node::IntOp(IntOp::Mod | IntOp::Div, x, _) = node {
            assert!(
                window
                    .iter()
                    .all(|&(tap, _)| !program.graph.mentions(x, tap)),
                "{program}"
            );
        }
    }
}

#[test]
fn a_stride_test_in_a_declared_sum_is_solved_too() {
    let body = "|y| sum(0..6, |i| if (y - i) % 3 == 0 { x.get([(y - i) / 3]).unwrap_or(0.0) } else { 0.0 })";
    assert_eq!(terms(&prepared(&[("x", F32, &[20])], &[60], body, 0)), [2]);
}

#[test]
fn a_convolution_and_its_gradients_are_single_matrix_products() {
    let (img, filters) = (
        ("img", F32, &[16, 40][..]),
        ("filters", F32, &[32, 16, 3][..]),
    );
    let conv =
        "sum(0..16, 0..3, |c, i| filters[[o, c, i]] * img.get([c, 2 * y + i - 1]).unwrap_or(0.0))";
    let activated =
        format!("let z: [f32; [32, 20]] = |o, y| {conv}; |o, y| (z[[o, y]] + 1.0).max(0.0)");
    let plain = format!("|o, y| {conv}");
    for (params, body, order) in [
        ([img, filters], &activated, 0),
        ([img, filters], &plain, 1),
        ([filters, img], &plain, 1),
    ] {
        let mut program = prepared(&params, &[32, 20], body, order);
        assert_eq!(maps(&program).len(), 1, "{program}");
        assert!(contraction::find(&mut program.graph, program.outputs[0]).is_some());
    }
}

#[test]
fn softmax_and_its_gradient_reduce_once_per_row() {
    let body = "|r, d| {
        let peak = max(0..500, |k| x[[r, k]]);
        (x[[r, d]] - peak).exp() / sum(0..500, |k| (x[[r, k]] - peak).exp())
    }";
    let of_order = |order| maps(&prepared(&[("x", F32, &[7, 500])], &[7, 500], body, order));
    assert_eq!(of_order(0), [7, 7, 3500]);
    assert_eq!(of_order(1), [7, 7, 7, 3500]);
}

#[test]
fn a_maximum_that_does_not_cancel_keeps_its_gradient() {
    let body = "|d| (x[[d]] - max(0..3, |k| x[[k]])).exp()";
    let program = prepared(&[("x", F32, &[3])], &[3], body, 1);
    assert_eq!(
        run(&program, &[&[2.0, 2.0, 2.0], &[1.0, 2.0, 4.0]]),
        [-6.0, 2.0, 4.0]
    );
}

#[test]
fn max_pooling_keeps_only_a_byte_for_each_window() {
    let body = "|y| max(0..3, |i| x.get([2 * y + i - 1]).unwrap_or(NEG_INFINITY))";
    let program = prepared(&[("x", F32, &[64])], &[32], body, 1);
    assert_eq!(maps(&program), [32, 64]);
    let tensors = program.live_tensors();
    assert!(
        tensors
            .iter()
            .any(|&id| program.graph.tensor(id).dtype == DType::U8)
    );
    assert!(!looks_up_an_address(&program));
}

#[test]
fn the_gradient_of_doubling_linearly_reads_four_neighbours() {
    let body = "|y| {
        let at = ((y as real + 0.5) * 0.5 - 0.5).max(0.0);
        sum(at as i64..at as i64 + 2, |i| (1.0 - (at - i as real).abs()) * x[[i.min(31)]])
    }";
    let program = prepared(&[("x", F32, &[32])], &[64], body, 1);
    assert_eq!((maps(&program), terms(&program)), (vec![32], vec![4]));
    assert!(!looks_up_an_address(&program) && program.checks.is_empty());
}

#[test]
fn a_source_that_a_window_passes_over_leaks_no_nan() {
    let body = "|y| x[[(y as real * 0.625) as i64]]";
    let program = prepared(&[("x", F32, &[10])], &[16], body, 1);
    for source in 0..16 {
        let mut cotangent = [1.0; 16];
        cotangent[source] = f64::NAN;
        let gradient = run(&program, &[&[0.0; 10], &cotangent]);
        let spoilt = (0..10).filter(|&target| gradient[target].is_nan());
        assert_eq!(Vec::from_iter(spoilt), [source * 5 / 8]);
    }
}

#[test]
fn the_gradient_of_reflection_is_three_shifted_reads() {
    let body = "|y| x[[39 - (39 - (y - 3).abs()).abs()]]";
    let program = prepared(&[("x", F32, &[40])], &[46], body, 1);
    let loads = nodes(&program)
        .into_iter()
        .filter(|node| matches!(node, Node::Load(..)));
    assert_eq!((loads.count(), terms(&program)), (3, vec![]));
}

#[test]
fn the_gradient_of_a_stencil_walks_no_further_than_its_taps() {
    let borders = [
        "at.clamp(0, 199)",
        "199 - (199 - at.abs()).abs()",
        "at % 200",
    ];
    for (border, reduction) in borders.iter().flat_map(|&at| [(at, "sum"), (at, "max")]) {
        let body = format!(
            "let inside = |at| {border};
            |y, x| {reduction}(0..5, 0..5, |i, j| img[[inside(y + i - 2), inside(x + j - 2)]])"
        );
        let program = prepared(&[("img", F32, &[200, 200])], &[200, 200], &body, 1);
        assert!(terms(&program).iter().all(|&n| n <= 25), "{program}");
        assert_eq!(sorted_counts(&program), []);
    }
}

#[test]
fn a_lookup_sorts_only_its_ids_and_walks_no_long_run() {
    let params = [
        ("table", F32, &[50_000, 768][..]),
        ("ids", DType::I64, &[65_536]),
    ];
    let program = prepared(&params, &[65_536, 768], "|b, d| table[[ids[[b]], d]]", 1);
    assert_eq!(sorted_counts(&program), [65_536]);
    assert!(
        terms(&program).iter().all(|&count| count <= 64),
        "{program}"
    );
}

#[test]
fn long_runs_of_equal_ids_sum_exactly() {
    let params = [("table", F32, &[4][..]), ("ids", DType::I32, &[9000])];
    let program = prepared(&params, &[9000], "|b| table[[ids[[b]]]]", 1);
    let ids: Vec<f64> = (0..9000)
        .map(|b| [0, 2, 2, 3, 2, 0, 2][b % 7].into())
        .collect();
    let cotangent: Vec<f64> = (0..9000).map(|b| (b % 11).into()).collect();
    let mut expected = [0.0; 4];
    (ids.iter().zip(&cotangent)).for_each(|(&id, value)| expected[id as usize] += value);
    assert_eq!(run(&program, &[&[0.0; 4], &ids, &cotangent]), expected);
}

#[test]
fn bags_sort_their_ids_once_whatever_the_offsets() {
    let params = [
        ("table", F32, &[3][..]),
        ("ids", DType::I64, &[100]),
        ("offsets", DType::I64, &[5]),
    ];
    let body = "|b| sum(offsets[[b]]..offsets[[b + 1]], |k| table[[ids[[k]]]])";
    let program = prepared(&params, &[4], body, 1);
    assert_eq!(sorted_counts(&program), [100]);
    let ids: Vec<f64> = (0..100).map(|k| (k % 3).into()).collect();
    for offsets in [[0.0, 7.0, 7.0, 50.0, 100.0], [10.0, 90.0, 3.0, 40.0, 41.0]] {
        let inputs = [&[0.0; 3][..], &ids, &offsets, &[1.0, 10.0, 100.0, 1000.0]];
        assert_eq!(
            run(&program, &inputs),
            run(&bound(&params, &[4], body, 1), &inputs)
        );
    }
}

#[test]
fn fifty_chained_ops_stay_small() {
    let link = |n: usize| {
        format!(
            "let x{}: [f32; [64]] = |i| x{n}[[i]] * x{n}[[i]].sin() + x{n}[[i]];",
            n + 1
        )
    };
    let chain = |links: usize, order| {
        let body = (0..links).map(link).collect::<String>() + &format!("x{links}");
        prepared(&[("x0", F32, &[64])], &[64], &body, order)
    };
    for order in 0..=2 {
        let [short, long] = [100, 200].map(|links| nodes(&chain(links, order)).len());
        assert!(
            long < short * 5 / 2,
            "order {order}: {short} and {long} nodes"
        );
    }
    assert_eq!([0, 1].map(|order| maps(&chain(50, order)).len()), [1, 1]);
}

#[test]
fn a_third_derivative_stays_small() {
    let body = "|r, d| {
        let mean = sum(0..90, |k| x[[r, k]]) / 90.0;
        let variance = sum(0..90, |k| (x[[r, k]] - mean).powi(2)) / 90.0;
        ((x[[r, d]] - mean) / (variance + 0.001).sqrt()).tanh()
    }";
    let program = prepared(&[("x", F32, &[5, 90])], &[5, 90], body, 3);
    assert!(nodes(&program).len() < 3000, "{}", nodes(&program).len());
    assert!(terms(&program).iter().all(|&count| count == 90));
}

#[test]
fn a_branch_not_taken_gives_zero_through_a_named_tensor() {
    let body = "let roots: [f32; [3]] = |i| x[[i]].sqrt(); |i| if x[[i]] > 0.0 { roots[[i]] } else { 0.0 }";
    let x = [-1.0, 0.0, 4.0];
    let first = prepared(&[("x", F32, &[3])], &[3], body, 1);
    assert_eq!(run(&first, &[&x, &[1.0; 3]]), [0.0, 0.0, 0.25]);
    let second = prepared(&[("x", F32, &[3])], &[3], body, 2);
    assert_eq!(
        run(&second, &[&x, &[1.0; 3], &[1.0; 3]]),
        [0.0, 0.0, -0.03125]
    );
}

#[test]
fn a_branch_not_taken_gives_zero_through_a_reduction() {
    let body = "|r, d| if x[[r, d]] > 0.0 { sum(0..2, |k| x[[r, k]].sqrt()) } else { 0.0 }";
    let program = prepared(&[("x", F32, &[2, 2])], &[2, 2], body, 1);
    assert_eq!(
        run(&program, &[&[-1.0, 0.0, 1.0, 4.0], &[1.0; 4]]),
        [0.0, 0.0, 1.0, 0.5]
    );
    assert!(
        reductions(&program)
            .iter()
            .all(|reduce| reduce.op() == Some(ReduceOp::Sum))
    );
}

#[test]
fn checks_that_no_data_decides_are_settled() {
    let checked = |size: usize| {
        transform::prepare(bound(
            &[("x", F32, &[size])],
            &[9],
            "|i| x[[i * (9 - i)]]",
            0,
        ))
    };
    assert!(checked(21).unwrap().checks.is_empty());
    assert!(
        checked(20)
            .unwrap_err()
            .message
            .contains("out of range 0..20")
    );
}

#[test]
fn a_division_that_comes_back_when_solved_ends_in_a_gather() {
    let params: [(&str, DType, &[usize]); 2] = [("x", F32, &[3, 37]), ("rows", F32, &[16])];
    let body = "|i| x[[rows[[i]] as i64, ((4 * i + 5) % 37 - 2).clamp(0, 36)]]";
    let gradient = bound(&params, &[16], body, 1);
    let counting: Vec<f64> = (1..=16).map(f64::from).collect();
    let rows: Vec<f64> = counting.iter().map(|n| n % 3.0).collect();
    let inputs = [&[0.0; 3 * 37], &rows[..], &counting[..]];
    let expected = run(&gradient, &inputs);
    assert_eq!(
        run(&transform::prepare(gradient).unwrap(), &inputs),
        expected
    );
}

#[test]
fn a_quotient_solved_by_a_later_equation_stays_in_range() {
    let body = "scatter_sum(0..2, 0..5, |i, j| Some(([j % 2, (1 + 3 * i + 4 * j) / 4], x[[i]])))";
    let scatter = bound(&[("x", F32, &[2])], &[6, 12], body, 0);
    let inputs: [&[f64]; 1] = [&[1.0, 10.0]];
    let expected = run(&scatter, &inputs);
    assert_eq!(
        run(&transform::prepare(scatter).unwrap(), &inputs),
        expected
    );
}

/// In the gradient the inner sum stands among its own terms, where solving for their index must
/// leave it alone.
#[test]
fn a_sum_within_a_range_from_data_keeps_its_own_variable() {
    let x: Vec<f64> = (0..70 * 8).map(|at| f64::from(at % 13 + 1)).collect();
    let params = [("x", F32, &[70, 8][..]), ("n", F32, &[2][..])];
    for index in ["k / 2", "(k + 3) % 8", "(k - 3).abs()"] {
        let norm = format!("sum(0..8, |k| x[[t, {index}]].powi(2)).sqrt()");
        let body = format!("|i| sum(0..n[[i]] as i64, |t| {norm})");
        let programs = [
            bound(&params, &[2], &body, 1),
            prepared(&params, &[2], &body, 1),
        ];
        let [expected, found] = programs.map(|each| run(&each, &[&x, &[3.0, 5.0], &[1.0, 2.0]]));
        let is_close = |(a, b): (&f64, &f64)| (a - b).abs() < 1e-5;
        assert!(found.iter().zip(&expected).all(is_close), "{index}");
    }
}
