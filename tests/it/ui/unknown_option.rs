use opforge::op;

#[op]
struct Shift {
    #[default(1)]
    by: i64,
}

#[op]
fn f<T: Float>(x: [T; [L]], #[options] shift: Shift) -> [T; [L]] {
    |i| x[[(i + shift.amount) % L]]
}

fn main() {}
