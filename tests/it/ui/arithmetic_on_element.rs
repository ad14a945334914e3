use opforge::op;

#[op]
fn f<T: Element>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[i]] + x[[i]]
}

fn main() {}
