//! One node as a C expression. Integers are 32 bits wide where their range proves that enough.

use super::Printer;
use super::transfer::element_type;
use crate::DType;
use crate::emit::Argument;
use crate::emit::precision::Shortcut;
use crate::ir::{Comparison, Id, IntOp, Interval, Linear, Node, RealOp, Type, Unary};

fn signed(wide: bool) -> &'static str {
    if wide { "i64" } else { "i32" }
}

fn unsigned(wide: bool) -> &'static str {
    if wide { "u64" } else { "u32" }
}

/// `m` and `s` such that `x / d = (high(x·m) + x) >> s` for every `x` below 2^(bits - 1).
fn magic(divisor: i64, bits: u32) -> (i64, i64) {
    let divisor = divisor as u128;
    let shift = divisor.next_power_of_two().ilog2();
    let multiplier = (((1 << shift) - divisor) << bits) / divisor + 1;
    (multiplier as i64, shift.into())
}

impl Printer<'_> {
    pub(super) fn is_wide(&self, id: Id) -> bool {
        !self.g.range(id).within(Interval::of(DType::I32))
    }

    pub(super) fn c_type(&self, id: Id) -> &'static str {
        match self.g.ty(id) {
            Type::Int => signed(self.is_wide(id)),
            Type::Real => "real",
            Type::Bool => "bool",
        }
    }

    /// A value that is in scope, with the type that [`Printer::c_type`] gives.
    pub(super) fn text(&mut self, id: Id) -> String {
        let precision = self.g.precision();
        match *self.g.node(id) {
            Node::Int(value) => self.parameters.integer(value, false),
            Node::Real(bits) => self.parameters.real(f64::from_bits(bits), precision),
            Node::Bool(value) => value.to_string(),
            Node::Var(var) => self.var_names[&var].clone(),
            Node::IntArg(position) => {
                let name = self.parameters.at_launch(Argument::Int(position));
                format!("({}){name}", self.c_type(id))
            }
            Node::RealArg(position) => self.parameters.at_launch(match precision {
                DType::F32 => Argument::Real32(position),
                _ => Argument::Real64(position),
            }),
            _ => {
                if !self.texts.contains_key(&id) {
                    self.constant(id, self.unnamed[&id].clone());
                    self.named.push((self.indent, id));
                }
                self.texts[&id].clone()
            }
        }
    }

    /// An integer at the given width.
    fn sized(&mut self, id: Id, wide: bool) -> String {
        let text = self.text(id);
        if wide == self.is_wide(id) {
            return text;
        }
        format!("({}){text}", signed(wide))
    }

    /// The operation of `id` on operands that are in scope.
    pub(super) fn expression(&mut self, id: Id) -> String {
        let g = self.g;
        match *g.node(id) {
            Node::Linear(ref sum) => self.linear(sum, self.is_wide(id)),
            Node::IntOp(op, a, b) => self.int_op(id, op, a, b),
            Node::Wrap(dtype, x) => format!("({}){}", element_type(dtype), self.text(x)),
            Node::ToInt(x) => match *g.node(x) {
                Node::Unary(Unary::RoundTiesEven, x) => self.call("to_int", "nearest_int", &[x]),
                _ => self.call("to_int", "to_int", &[x]),
            },
            Node::ToBits(x) if self.is_wide(id) => self.apply("__double_as_longlong", &[x]),
            Node::ToBits(x) => self.apply("__float_as_int", &[x]),
            Node::Unary(op, x) => self.unary(id, op, x),
            Node::RealOp(op, a, b) => self.real_op(id, op, a, b),
            Node::MulAdd(a, b, c) => self.library("fma", &[a, b, c]),
            Node::Round(dtype, x) => {
                let encoded = self.encoded(x, dtype);
                self.decoded(&encoded, dtype)
            }
            Node::ToReal(x) => match self.real_of_fields(x) {
                Some(text) => text,
                None => format!("(real){}", self.text(x)),
            },
            Node::FromBits(dtype, x) => {
                let bits = self.text(x);
                self.decoded(&bits, dtype)
            }
            Node::AtLeast(x, bound) => self.against(x, ">=", bound),
            Node::Equals(x, value) => self.against(x, "==", value),
            Node::Compare(Comparison::Less, a, b) => self.infix(a, "<", b),
            Node::Compare(Comparison::LessOrEqual, a, b) => self.infix(a, "<=", b),
            Node::Compare(Comparison::Equal, a, b) => self.infix(a, "==", b),
            Node::Overflows(op, a, b) => {
                let name = format!("{op:?}_overflows").to_lowercase();
                self.call("overflows", &name, &[a, b])
            }
            Node::Not(x) => format!("!{}", self.text(x)),
            Node::All(ref parts) => {
                let parts: Vec<String> = parts.iter().map(|&part| self.text(part)).collect();
                parts.join(" & ")
            }
            Node::Select(condition, a, b) => {
                format!("{} ? {}", self.text(condition), self.infix(a, ":", b))
            }
            Node::Load(..) | Node::Fold(..) | Node::State(_) => {
                unreachable!("lowering leaves no load or fold")
            }
            _ => self.text(id),
        }
    }

    fn infix(&mut self, a: Id, operator: &str, b: Id) -> String {
        format!("{} {operator} {}", self.text(a), self.text(b))
    }

    fn against(&mut self, x: Id, operator: &str, constant: i64) -> String {
        let (x, constant) = (self.text(x), self.parameters.integer(constant, false));
        format!("{x} {operator} {constant}")
    }

    fn apply(&mut self, function: &str, arguments: &[Id]) -> String {
        let arguments: Vec<String> = arguments.iter().map(|&id| self.text(id)).collect();
        format!("{function}({})", arguments.join(", "))
    }

    /// A function from the section `helper` of the prelude.
    fn call(&mut self, helper: &'static str, function: &str, arguments: &[Id]) -> String {
        self.helpers.insert(helper);
        self.apply(function, arguments)
    }

    /// A function of CUDA's maths library, at the graph's precision.
    fn library(&mut self, function: &str, arguments: &[Id]) -> String {
        let single = self.g.precision() == DType::F32;
        let suffix = if single { "f" } else { "" };
        self.apply(&format!("{function}{suffix}"), arguments)
    }

    /// The result fits its type, so arithmetic that wraps on the way still gives it exactly.
    pub(super) fn linear(&mut self, sum: &Linear, wide: bool) -> String {
        let reach = |&(term, k): &(Id, i64)| {
            let Interval { low, high } = self.g.range(term);
            u128::from(low.unsigned_abs().max(high.unsigned_abs())) * u128::from(k.unsigned_abs())
        };
        let reach = sum.terms.iter().map(reach);
        let reach = reach.fold(sum.constant.unsigned_abs().into(), u128::saturating_add);
        let may_wrap = reach >> if wide { 63 } else { 31 } != 0;
        let mut text = String::new();
        let terms = sum.terms.iter().map(|&(term, k)| (Some(term), k));
        for (term, k) in terms.chain((sum.constant != 0).then_some((None, sum.constant))) {
            let subtracts = k < 0 && !self.parameters.lifts() || (k == -1 && term.is_some());
            let size = if subtracts { k.wrapping_neg() } else { k };
            text += match (text.is_empty(), subtracts) {
                (true, false) => "",
                (true, true) => "-",
                (false, false) => " + ",
                (false, true) => " - ",
            };
            let mut factors = Vec::new();
            if size != 1 || term.is_none() {
                factors.push(self.parameters.integer(size, false));
            }
            match term {
                Some(term) if may_wrap => {
                    factors.push(format!("({}){}", unsigned(wide), self.text(term)));
                }
                Some(term) => factors.push(self.sized(term, wide)),
                None => {}
            }
            text += &factors.join(" * ");
        }
        text
    }

    fn int_op(&mut self, id: Id, op: IntOp, a: Id, b: Id) -> String {
        let wide = [id, a, b].iter().any(|&id| self.is_wide(id));
        if let Some((x, divisor)) = self.g.as_by_constant(op, id)
            && matches!(op, IntOp::Div | IntOp::Mod)
        {
            return self.divide(x, divisor, op == IntOp::Mod, wide);
        }
        let is_natural = self.g.range(a).low >= 0 && self.g.range(b).low > 0;
        let is_short = !wide && self.g.range(b).within(Interval::new(0, 31));
        let (a, b) = (self.sized(a, wide), self.sized(b, wide));
        let wrapping = |operator: &str| format!("({0}){a} {operator} ({0}){b}", unsigned(wide));
        let mut helper = |helper: &'static str, function: &str| {
            self.helpers.insert(helper);
            format!("{function}({a}, {b})")
        };
        match op {
            IntOp::Add => wrapping("+"),
            IntOp::Sub => wrapping("-"),
            IntOp::Mul => wrapping("*"),
            IntOp::Div if is_natural => wrapping("/"),
            IntOp::Mod if is_natural => wrapping("%"),
            IntOp::Div => helper("any_div", "any_div"),
            IntOp::Mod => helper("any_div", "any_mod"),
            IntOp::Pow => helper("overflows", "int_pow"),
            IntOp::Min => format!("min({a}, {b})"),
            IntOp::Max => format!("max({a}, {b})"),
            IntOp::BitAnd => format!("{a} & {b}"),
            IntOp::BitOr => format!("{a} | {b}"),
            IntOp::BitXor => format!("{a} ^ {b}"),
            IntOp::Shl => format!("(u64){a} << ({b} & 63)"),
            IntOp::Shr if is_short => format!("{a} >> {b}"),
            IntOp::Shr => format!("(i64){a} >> ({b} & 63)"),
        }
    }

    /// The floor quotient or the remainder by a positive constant.
    fn divide(&mut self, x: Id, divisor: i64, remainder: bool, wide: bool) -> String {
        let (natural, ty) = (self.g.range(x).low >= 0, unsigned(wide));
        let x = self.sized(x, wide);
        let quotient = if self.parameters.lifts() {
            let (multiplier, shift) = magic(divisor, if wide { 64 } else { 32 });
            let multiplier = self.parameters.lifted(ty, multiplier);
            let shift = self.parameters.lifted("i32", shift);
            self.helpers.insert("magic_div");
            let function = if natural { "magic" } else { "magic_floor" };
            format!("{function}_div({x}, {multiplier}, {shift})")
        } else if divisor.count_ones() == 1 && remainder {
            return format!("{x} & {}", self.parameters.integer(divisor - 1, wide));
        } else if divisor.count_ones() == 1 {
            format!("{x} >> {}", divisor.ilog2())
        } else if natural {
            let operator = if remainder { "%" } else { "/" };
            return format!("({ty}){x} {operator} {divisor}u");
        } else {
            self.helpers.insert("floor_div");
            format!("floor_div({x}, ({ty}){divisor})")
        };
        if !remainder {
            return quotient;
        }
        let divisor = self.parameters.integer(divisor, wide);
        format!("({ty}){x} - ({ty}){quotient} * {divisor}")
    }

    fn unary(&mut self, id: Id, op: Unary, x: Id) -> String {
        let quick = self.shortcuts.contains_key(&id);
        let coarse = self.shortcuts.get(&id) == Some(&Shortcut::Coarse);
        let beside_one = self.shortcuts.get(&id) == Some(&Shortcut::BesideOne);
        let function = match op {
            Unary::Exp if coarse => return self.call("coarse", "coarse_exp", &[x]),
            Unary::Tanh if coarse => return self.call("coarse", "coarse_tanh", &[x]),
            Unary::Tanh if beside_one => return self.call("beside_one", "tanh_beside_one", &[x]),
            Unary::Erf if beside_one => return self.call("beside_one", "erf_beside_one", &[x]),
            Unary::Ln1p if self.g.precision() == DType::F32 && self.g.is_fraction(x) => {
                return self.call("fraction", "ln_1p_of_fraction", &[x]);
            }
            Unary::Neg => return format!("-({})", self.text(x)),
            Unary::Detach => return self.text(x),
            Unary::Exp if quick => return self.call("quick", "quick_exp", &[x]),
            Unary::Sigmoid if quick => return self.call("quick", "quick_sigmoid", &[x]),
            Unary::Sigmoid if self.g.precision() == DType::F32 => {
                return self.call("sigmoid", "sigmoid", &[x]);
            }
            Unary::Sigmoid => return format!("1 / (1 + exp(-{}))", self.text(x)),
            Unary::Abs => "fabs",
            Unary::Floor => "floor",
            Unary::Ceil => "ceil",
            Unary::Round => "round",
            Unary::RoundTiesEven => "rint",
            Unary::Sqrt => "sqrt",
            Unary::Exp => "exp",
            Unary::ExpM1 => "expm1",
            Unary::Ln => "log",
            Unary::Ln1p => "log1p",
            Unary::Sin => "sin",
            Unary::Cos => "cos",
            Unary::Log2 => "log2",
            Unary::Log10 => "log10",
            Unary::Tan => "tan",
            Unary::Asin => "asin",
            Unary::Acos => "acos",
            Unary::Atan => "atan",
            Unary::Sinh => "sinh",
            Unary::Cosh => "cosh",
            Unary::Tanh => "tanh",
            Unary::Erf => "erf",
        };
        self.library(function, &[x])
    }

    fn real_op(&mut self, id: Id, op: RealOp, a: Id, b: Id) -> String {
        let shortcut = self.shortcuts.get(&id).copied();
        match op {
            RealOp::Add => match [(a, b), (b, a)]
                .into_iter()
                .find_map(|(term, other)| Some((self.g.as_exact_product(term)?, other)))
            {
                Some(([scale, x], other)) => self.library("fma", &[scale, x, other]),
                None => self.infix(a, "+", b),
            },
            RealOp::Sub => self.infix(a, "-", b),
            RealOp::Mul => self.infix(a, "*", b),
            RealOp::Div => match shortcut {
                Some(Shortcut::Quick | Shortcut::Coarse) => {
                    self.call("quick", "quick_div", &[a, b])
                }
                Some(Shortcut::RootDivision) => self.call("shared_div", "moderate_div", &[a, b]),
                Some(Shortcut::SharedDivision) => match self.g.as_real(b) {
                    Some(1e-18..1e18) => self.call("shared_div", "moderate_div<true>", &[a, b]),
                    Some(_) => self.call("shared_div", "shared_div<true>", &[a, b]),
                    None => self.call("shared_div", "shared_div", &[a, b]),
                },
                Some(Shortcut::RoundedDivision) => self.call("shared_div", "rounded_div", &[a, b]),
                Some(Shortcut::BesideOne) | None => self.infix(a, "/", b),
            },
            RealOp::Min if shortcut.is_some() => self.call("extrema", "quick_min", &[a, b]),
            RealOp::Max if shortcut.is_some() => self.call("extrema", "quick_max", &[a, b]),
            RealOp::Min => self.call("extrema", "real_min", &[a, b]),
            RealOp::Max => self.call("extrema", "real_max", &[a, b]),
            RealOp::Pow if self.g.as_real(a) == Some(2.0) => self.library("exp2", &[b]),
            RealOp::Pow
                if shortcut.is_some()
                    && self
                        .g
                        .as_real(b)
                        .is_some_and(|power| power.fract().abs() > 0.0 && power.abs() <= 4.0) =>
            {
                self.call("quick", "quick_pow", &[a, b])
            }
            RealOp::Pow => self.library("pow", &[a, b]),
            RealOp::Rem => self.library("fmod", &[a, b]),
            RealOp::Atan2 => self.library("atan2", &[a, b]),
            RealOp::Hypot => self.library("hypot", &[a, b]),
        }
    }
}
