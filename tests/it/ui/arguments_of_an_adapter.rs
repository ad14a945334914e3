use opforge::__private::{Arguments, TensorOp};
use opforge::op;

struct Tensor;
struct Var;

fn apply<'a, O: TensorOp>(_: impl Arguments<O, &'a Tensor, &'a Var>) {}

#[op]
fn scale<T: Float>(x: [T; [L]], by: f64) -> [T; [L]] {
    |i| by * x[[i]]
}

fn main() {
    apply::<scale>((&Tensor,));
    apply::<scale>((&Tensor, 2));
}
