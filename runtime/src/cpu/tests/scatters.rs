use opforge_codegen::DType::{BF16, F32, F64, I32, I64};
use opforge_codegen::ir::Value;

use super::harness::Case;

#[track_caller]
fn check_scatter(case: &Case) {
    let labels = case.check().labels();
    assert!(
        labels
            .iter()
            .any(|label| label.ends_with("an entry at a time")),
        "{labels:?}"
    );
}

#[test]
fn rows_go_where_ids_say() {
    let lookup = "fn f<T: Float>(table: [T; [V, D]], ids: [i64; [N]]) -> [T; [N, D]] {
        |n, d| table.get([ids[[n]], d]).unwrap_or(0.0)
    }";
    // Threads part the largest table in the middle of a row. Some ids lie outside.
    for (dtype, [rows, width, ids]) in [
        (F32, [301, 67, 600]),
        (BF16, [7, 3, 900]),
        (F64, [40, 1, 50]),
    ] {
        let case = Case::new(lookup).reals(dtype, &[rows, width]);
        check_scatter(
            &case
                .ints(I64, &[ids], |at| (at * at % (rows + 5)) as i64 - 2)
                .gradients(),
        );
    }
}

#[test]
fn each_channel_has_its_own_part_of_the_target() {
    let boxes =
        "fn f(img: [f32; [N, C, L]], image: [i32; [B]], first: [i32; [B]]) -> [f32; [B, C, 9]] {
        |b, c, x| sum(0..2, |i| img[[image[[b]], c, first[[b]] + 2 * x + i]] * (i + 1) as real)
    }";
    for channels in [3, 250] {
        let case = Case::new(boxes)
            .f32(&[2, channels, 30])
            .ints(I32, &[5], |at| at as i64 % 2);
        check_scatter(&case.ints(I32, &[5], |at| at as i64 * 3).gradients());
    }
}

#[test]
fn ranges_from_data_of_very_different_lengths() {
    let bags =
        "fn f(table: [f32; [V, D]], ids: [i32; [N]], ends: [i32; [B]]) -> [f32; [B - 1, D]] {
        |b, d| sum(ends[[b]]..ends[[b + 1]], |j| table[[ids[[j]], d]])
    }";
    let case = Case::new(bags)
        .f32(&[23, 10])
        .ints(I32, &[400], |at| (at * 7 % 23) as i64);
    check_scatter(
        &case
            .ints(I32, &[30], |at| {
                (at / 2 + 380 * usize::from(at > 11)) as i64
            })
            .gradients(),
    );
}

#[test]
fn a_maximum_gives_its_cotangent_to_one_place() {
    let pool = "fn f(x: [f32; [C, H, W]]) -> [f32; [C, H / 2, W / 2]] {
        |c, y, z| max(0..3, 0..3, |i, j| x.get([c, 2 * y + i - 1, 2 * z + j - 1]).unwrap_or(NEG_INFINITY))
    }";
    check_scatter(&Case::new(pool).f32(&[20, 12, 18]).gradients());
}

#[test]
fn many_entries_at_one_element_lose_nothing() {
    let total = "fn f<T: Element>(values: [T; [N]], slots: [i32; [N]]) -> [f32; [2]] {
        scatter_sum(0..N, |n| ([slots[[n]]], values[[n]] as real))
    }";
    let value = |at| Value::Real(if at == 0 { f64::from(1 << 24) } else { 1.0 });
    let case = Case::new(total)
        .tensor(F32, &[70_001], value)
        .ints(I32, &[70_001], |_| 1);
    assert_eq!(
        case.run().unwrap()[0],
        [0.0, f64::from((1 << 24) + 70_000)].map(Value::Real)
    );
}
