//! An integer sum is a fault exactly when its exact value does not fit.

use opforge::Result;
use opforge_codegen::DType::{I32, I64};
use opforge_codegen::ir::Value;

use super::{Case, Executor, on_each_executor};

const SUMS: [&str; 4] = [
    "|i| sum(0..L, |k| x[[k]])",
    "|i| sum(0..n[[0]], |k| x[[k]])",
    "scatter_sum(0..L, |k| ([0], x[[k]]))",
    "scatter_sum(0..L, |k| ([n[[0]] - L], x[[k]]))",
];

fn sum_of(body: &str, dtype: opforge_codegen::DType, terms: &[i64]) -> Result<Case> {
    let source = format!("fn f<I: Int>(x: [I; [L]], n: [i64; [1]]) -> [i64; [1]] {{ {body} }}");
    let case = Case::new(&source)?.ints("x", dtype, terms);
    Ok(case.ints("n", I64, &[terms.len() as i64]))
}

fn overflow_is_a_fault(executor: Executor) -> Result<()> {
    let (max, min) = (i64::MAX, i64::MIN);
    let lists = [
        vec![max, 1],
        vec![max - 1, 1],
        vec![min, -1],
        vec![min + 1, -1],
        // Partial sums may leave the range, and the total may wrap all the way round.
        vec![max, max, min, min],
        vec![max, max, 1, 1],
        vec![min, min, min, min],
        vec![max / 600; 600],
        vec![max / 600 + 1; 600],
    ];
    for body in SUMS {
        for terms in &lists {
            let exact: i128 = terms.iter().copied().map(i128::from).sum();
            match (
                sum_of(body, I64, terms)?.outcome(executor)?,
                i64::try_from(exact),
            ) {
                (Ok(found), Ok(exact)) => assert_eq!(found, [[Value::Int(exact)]], "{body}"),
                (Err(fault), Err(_)) => assert!(fault.contains("sum overflows"), "{fault}"),
                (found, _) => panic!("{body} gave {found:?} for {exact}"),
            }
        }
    }
    Ok(())
}

/// The ranges may hold 2^48 terms, so the limbs are shorter.
fn overflow_over_ranges_from_data_is_a_fault(executor: Executor) -> Result<()> {
    let body = "|i| sum(0..n[[0]], 0..n[[0]], |j, k| x[[0]])";
    for (term, fits) in [
        (i64::MAX / 9, true),
        (i64::MAX / 9 + 1, false),
        (i64::MIN / 9 - 1, false),
    ] {
        let found = sum_of(body, I64, &[term; 3])?.outcome(executor)?;
        assert_eq!(found.ok(), fits.then(|| vec![vec![Value::Int(term * 9)]]));
    }
    Ok(())
}

fn a_branch_not_taken_is_no_fault(executor: Executor) -> Result<()> {
    let body = "|i| if n[[0]] > 2 { sum(0..L, |k| x[[k]]) } else { 7 }";
    let found = sum_of(body, I64, &[i64::MAX, 1])?.outcome(executor)?;
    assert_eq!(found, Ok(vec![vec![Value::Int(7)]]));
    Ok(())
}

on_each_executor! {
    overflow_is_a_fault, overflow_over_ranges_from_data_is_a_fault, a_branch_not_taken_is_no_fault,
}

#[test]
fn narrow_terms_need_no_check() -> Result<()> {
    for body in [SUMS[0], SUMS[2]] {
        for (dtype, is_checked) in [(I32, false), (I64, true)] {
            let explanation = sum_of(body, dtype, &[1; 100])?.plan()?.explanation;
            assert_eq!(explanation.contains("checks"), is_checked, "{explanation}");
        }
    }
    Ok(())
}
