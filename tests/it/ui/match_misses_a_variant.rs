use opforge::op;

enum Mode {
    Keep,
    Zero,
}

#[op]
fn f<T: Float>(x: [T; [L]], mode: Mode) -> [T; [L]] {
    |i| match mode {
        Mode::Keep => x[[i]],
    }
}

fn main() {}
