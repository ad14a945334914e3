use opforge::{Result, Tensor, op};

#[op]
fn f<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[j]]
}

#[op]
fn g<T: Float>(x: [T; [L]]) -> [T; [L]] {
    f(x)
}

fn user(x: &Tensor<f32>) -> Result<Tensor<f32>> {
    f::vjp(x, &f(x)?).x.run()
}

fn main() {
    let _ = user;
}
