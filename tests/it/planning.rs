//! Planning costs in proportion to an op's size. Steps and terms are counted, not time.

#[allow(dead_code)]
#[path = "../../benches/planning/inputs.rs"]
mod inputs;

use opforge::__private::codegen::DType;
use opforge::__private::codegen::ir::oracle::{self, Arguments};
use opforge::__private::codegen::ir::{Graph, Id, Node, Program, Source, Value, work};
use opforge::__private::runtime::threads::on_large_stack;

use inputs::{Input, lookup, plan_for_cpu, plan_for_gpu, ragged};

/// The prepared program, which both devices must be able to plan.
fn planned(input: &Input) -> Program {
    let program = input.prepare().unwrap();
    plan_for_cpu(&program);
    plan_for_gpu(&program).unwrap();
    program
}

/// How many nodes a run evaluates, if every loop is as long as it may be.
fn evaluations(program: &Program) -> f64 {
    let graph = &program.graph;
    let of_node = |id: Id| graph.points(graph.free_vars(id)) as f64;
    let of_tensor = |tensor| {
        let nodes = graph.reachable(&graph.tensor(tensor).source.roots());
        nodes.into_iter().map(of_node).sum::<f64>()
    };
    program.live_tensors().into_iter().map(of_tensor).sum()
}

fn nodes(program: &Program) -> Vec<Id> {
    let graph = &program.graph;
    let tensors = program.live_tensors().into_iter();
    let roots = tensors.flat_map(|id| graph.tensor(id).source.roots());
    graph.reachable(&roots.collect::<Vec<_>>())
}

/// The longest loop whose count data does not give.
fn longest_fixed_loop(program: &Program) -> i64 {
    let graph = &program.graph;
    let counts = nodes(program)
        .into_iter()
        .flat_map(|id| match graph.node(id) {
            Node::Fold(fold, _) => fold.over.to_vec(),
            _ => Vec::new(),
        });
    let fixed = counts.filter(|&(_, count)| !graph.reads_data(count));
    fixed.map(|(var, _)| graph.extent(var)).max().unwrap_or(0)
}

/// The elements of the largest table or sort.
fn largest_lookup_aid(program: &Program) -> i64 {
    let tensors = program.live_tensors().into_iter();
    let tensors = tensors.map(|id| program.graph.tensor(id));
    let aids =
        tensors.filter(|aid| matches!(aid.source, Source::Table(_) | Source::SortOrder { .. }));
    aids.map(|aid| aid.elements()).max().unwrap_or(0)
}

/// The result for small whole numbers, whose sums are exact in any order.
fn run(program: &Program) -> Vec<Value> {
    let graph: &Graph = &program.graph;
    let inputs = graph.tensor_ids().map(|id| graph.tensor(id));
    let inputs = inputs.filter(|tensor| matches!(tensor.source, Source::Input(_)));
    let element = |at: i64| Value::Int((at * at + 3 * at + 5) % 41);
    let tensors = inputs.map(|tensor| (0..tensor.elements()).map(element).collect());
    let arguments = Arguments {
        tensors: tensors.collect(),
        ..Arguments::default()
    };
    let mut outcome = oracle::run(program, &arguments);
    assert_eq!(outcome.faults, [""; 0]);
    outcome.outputs.remove(0)
}

fn assert_preparing_keeps_values(input: &Input) {
    let prepared = input.prepare().unwrap();
    assert_eq!(run(&prepared), run(&input.bind().unwrap()), "{prepared}");
}

#[test]
fn nested_divisions_have_a_closed_form_that_reads_each_source_once() {
    // The last number bounds the terms for each source, counting those that a guard skips.
    for (index, targets, terms) in [
        ("i / 3 % 256", 256, 1.01),
        ("i / 2 % 4", 4, 1.01),
        ("(i + 5) / 7 % 12 / 5", 3, 4.0),
        ("i % 100 / 7 % 13", 13, 4.0),
        ("5 * i / 3 % 11", 11, 5.0),
    ] {
        for len in [100_003, 1 << 20, (1 << 30) + 1] {
            let start = work::spent();
            let program = lookup(index, targets, len).prepare().unwrap();
            assert!(work::spent() - start < 30_000, "{index}");
            assert!(largest_lookup_aid(&program) <= 1000, "{program}");
            let graph = &program.graph;
            let mut reads = nodes(&program);
            reads.retain(|&id| matches!(graph.node(id), Node::Load(..)));
            let reads = reads.iter().map(|&id| graph.points(graph.free_vars(id)));
            assert!(
                (reads.sum::<i64>() as f64) < terms * len as f64,
                "{program}"
            );
        }
        assert_preparing_keeps_values(&lookup(index, targets, 2003));
    }
}

#[test]
fn divisions_with_no_good_closed_form_search_no_further_than_a_sort() {
    for index in [
        "(i / 3 + i / 5 + i % 7) % 1009",
        "i * 2654435761 % 4294967311 % 1009",
    ] {
        let len = 1 << 22;
        let program = lookup(index, 1009, len).prepare().unwrap();
        assert!(evaluations(&program) < 1000.0 * len as f64, "{program}");
        assert_preparing_keeps_values(&lookup(index, 1009, 503));
    }
}

#[test]
fn a_chain_costs_in_proportion_to_its_length_to_plan_and_to_run() {
    type Family = fn(usize) -> Input;
    // A GPU kernel grows with a chain for the first twenty stages or so, and longer chains take
    // seconds unoptimised. So most skip the GPU here, and the benchmark shows them.
    let families: [(&str, Family, usize, bool); 7] = [
        ("normalising", inputs::normalising, 24, true),
        ("softmax", inputs::softmaxes, 12, false),
        ("else if", inputs::else_ifs, 60, true),
        ("match", inputs::matches, 60, true),
        ("Sinkhorn", inputs::sinkhorn, 12, false),
        ("residual", inputs::residual, 16, false),
        ("stencil", inputs::stencil, 8, false),
    ];
    for (name, family, size, with_gpu) in families {
        let costs = |size| {
            let start = work::spent();
            let program = family(size).prepare().unwrap();
            plan_for_cpu(&program);
            if with_gpu {
                plan_for_gpu(&program).unwrap();
            }
            Ok([(work::spent() - start) as f64, evaluations(&program)])
        };
        let [short, long] = [size, 3 * size].map(|size| on_large_stack(|| costs(size)).unwrap());
        let [planning, running] = [0, 1].map(|at| long[at] / short[at]);
        assert!(planning.max(running) < 5.0, "{name}: {planning}, {running}");
    }
}

#[test]
fn each_arm_of_a_long_chain_gives_its_own_slope() {
    let arm = |at: usize| {
        format!(
            "if x[[i]] < {at}.5 {{ x[[i]] * {at}.0 + x[[{}]] }} else ",
            at % 2
        )
    };
    let arms: String = (0..60).map(arm).collect();
    let input = Input::new(&[41], &[41], format!("|i| {arms} {{ 0.0 }}"));
    // `x` and the cotangent hold the same whole numbers, and each takes the arm of its own number.
    let values = (0..41_i64).map(|at| (at * at + 3 * at + 5) % 41);
    let mut expected: Vec<i64> = values.clone().map(|value| value * value).collect();
    values.for_each(|value| expected[value as usize % 2] += value);
    let found = run(&input.prepare().unwrap());
    assert_eq!(
        found.into_iter().map(Value::int).collect::<Vec<_>>(),
        expected
    );
}

#[test]
fn a_gradient_walks_a_range_from_data_no_further_than_its_count() {
    for term in [
        "x[[i, t % 8]]",
        "x[[i, t % 7]]",
        "x[[i, t / 3 % 8]]",
        "x[[i, t / 100 % 8]]",
        "x[[i, (5 - t) % 8]]",
        "x[[i, (3 * t + i) % 7]] * t as real",
        "x[[t % 5, t / 2 % 8]]",
        "x[[i, t.min(7)]]",
        "x.get([i, t / 2]).unwrap_or(0.0)",
        "sum(0..n[[4 - i]], |u| x[[i, (t + u) % 8]])",
        "sum(0..n[[4 - i]], |u| x[[t % 5, u % 8]])",
    ] {
        let input = ragged(5, term);
        let program = planned(&input);
        assert!(longest_fixed_loop(&program) <= 1024, "{term}: {program}");
        assert_preparing_keeps_values(&input);
    }
}

#[test]
fn a_huge_range_is_cut_to_where_its_terms_vary() {
    for body in [
        "sum(0..K, |j| x.get([i + j]).unwrap_or(0.0))",
        "sum(-K / 2..K / 2, |j| 3.0 * x.get([(i - j) / 2]).unwrap_or(0.0))",
        "sum(0..K, |j| if j < 3 { x[[(i + j) % 9]] } else { 0.0 })",
        "sum(0..K, |j| if j < n[[i]] { x[[j % 9]] } else { 0.0 })",
        "max(0..K, |j| x.get([i + j]).unwrap_or(7.0))",
        "x[[argmin(0..K, |j| x.get([i + j]).unwrap_or(7.0)) % 9]]",
        "sum(0..K, 0..K, |j, l| x.get([i + j + l]).unwrap_or(0.0))",
    ] {
        for order in [0, 1] {
            let with_length = |length: &str| {
                let input = Input::new(&[9], &[9], format!("let K = {length}; |i| {body}"));
                input.with("n", DType::I64, &[9]).order(order)
            };
            let huge = planned(&with_length("1 << 50"));
            assert!(longest_fixed_loop(&huge) < 64, "{huge}");
            assert_eq!(
                run(&huge),
                run(&with_length("64").bind().unwrap()),
                "{body}"
            );
        }
    }
}

#[test]
fn a_huge_range_that_cannot_be_cut_is_refused() {
    for term in ["x[[j % 9]]", "x[[i]] * j as real"] {
        let input = Input::new(&[9], &[9], format!("|i| sum(0..1 << 62, |j| {term})"));
        let refusal = input.order(0).prepare().map(drop).unwrap_err();
        assert!(refusal.contains("the limit is 2^44"), "{refusal}");
    }
}

#[test]
fn planning_stops_soon_after_its_limit_wherever_that_falls() {
    let each = [
        inputs::softmaxes(1).order(2),
        inputs::else_ifs(30),
        inputs::stencil(2),
        inputs::residual(2),
        lookup("i * i % 41 / 2", 21, 500),
        ragged(5, "x[[n[[t % 5]] % 5, t / 3 % 8]]"),
    ];
    for input in each {
        let start = work::spent();
        input.prepare().unwrap();
        let needed = work::spent() - start;
        for limit in (0..20).map(|part| needed * part / 20) {
            let (start, mut refusal) = (work::spent(), None);
            work::limited(limit, || refusal = input.prepare().err()).unwrap_err();
            assert!(refusal.unwrap().contains("planning is past the limit"));
            assert!(
                work::spent() - start < limit + needed / 8 + 8000,
                "{limit} of {needed}"
            );
        }
    }
}
