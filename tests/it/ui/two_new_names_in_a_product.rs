use opforge::op;

#[op]
fn f<T: Float>(x: [T; [(A, B)]]) -> [T; [A]] {
    |i| x[[i]]
}

fn main() {}
