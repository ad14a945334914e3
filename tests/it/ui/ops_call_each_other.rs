use opforge::op;

#[op]
fn even(n: i64) -> bool {
    odd(n - 1)
}

#[op]
fn odd(n: i64) -> bool {
    even(n - 1)
}

fn main() {}
