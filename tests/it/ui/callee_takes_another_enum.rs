use opforge::op;

enum Mode {
    Keep,
    Zero,
}

enum Other {
    Keep,
}

#[op]
fn keeps(mode: Mode) -> bool {
    mode == Mode::Keep
}

#[op]
fn f() -> bool {
    keeps(Other::Keep)
}

fn main() {}
