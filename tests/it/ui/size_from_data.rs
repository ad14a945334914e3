use opforge::op;

#[op]
fn f<T: Float>(ids: [i64; [L]]) -> [T; [len]] {
    let len = ids[[0]];
    |i| 0.0
}

fn main() {}
