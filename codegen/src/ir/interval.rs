//! Range analysis: the interval that holds every value of an integer expression.

use super::node::IntOp;
use crate::DType;

/// Both ends are included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Interval {
    pub low: i64,
    pub high: i64,
}

impl Interval {
    pub const FULL: Interval = Interval::new(i64::MIN, i64::MAX);

    pub const fn new(low: i64, high: i64) -> Interval {
        Interval { low, high }
    }

    pub const fn point(value: i64) -> Interval {
        Interval::new(value, value)
    }

    /// The values of an integer type.
    pub fn of(dtype: DType) -> Interval {
        match dtype {
            DType::I8 => Interval::new(i8::MIN.into(), i8::MAX.into()),
            DType::U8 | DType::Bool => Interval::new(0, u8::MAX.into()),
            DType::I16 => Interval::new(i16::MIN.into(), i16::MAX.into()),
            DType::U16 => Interval::new(0, u16::MAX.into()),
            DType::I32 => Interval::new(i32::MIN.into(), i32::MAX.into()),
            DType::U32 => Interval::new(0, u32::MAX.into()),
            _ => Interval::FULL,
        }
    }

    /// The interval between two exact ends, if both fit in `i64`.
    pub fn exact(low: i128, high: i128) -> Option<Interval> {
        Some(Interval::new(low.try_into().ok()?, high.try_into().ok()?))
    }

    pub fn contains(self, value: i64) -> bool {
        self.low <= value && value <= self.high
    }

    pub fn within(self, outer: Interval) -> bool {
        outer.low <= self.low && self.high <= outer.high
    }

    pub fn union(self, other: Interval) -> Interval {
        Interval::new(self.low.min(other.low), self.high.max(other.high))
    }

    /// Holds `a op b` for all `a` in `self` and `b` in `other`; `None` if that may overflow.
    pub fn apply(self, op: IntOp, other: Interval) -> Option<Interval> {
        let (a, b) = (self, other);
        match op {
            IntOp::Add => a.corners(b, |x, y| x + y),
            IntOp::Sub => a.corners(b, |x, y| x - y),
            IntOp::Mul => a.corners(b, |x, y| x * y),
            IntOp::Div if b.low > 0 => a.corners(b, i128::div_euclid),
            IntOp::Div if a.low >= 0 && b.low >= 0 => Some(Interval::new(0, a.high)),
            IntOp::Div if a.low == i64::MIN && b.contains(-1) => None,
            IntOp::Div if a.low == i64::MIN => Some(Interval::FULL),
            IntOp::Div => Interval::exact(-a.magnitude(), a.magnitude()),
            IntOp::Mod if a.low >= 0 && b.low > 0 => Some(Interval::new(0, a.high.min(b.high - 1))),
            IntOp::Mod => Some(Interval::new(b.low.min(-1) + 1, b.high.max(1) - 1)),
            IntOp::Min => Some(Interval::new(a.low.min(b.low), a.high.min(b.high))),
            IntOp::Max => Some(Interval::new(a.low.max(b.low), a.high.max(b.high))),
            IntOp::BitAnd => Some(match (a.low >= 0, b.low >= 0) {
                (true, true) => Interval::new(0, a.high.min(b.high)),
                (true, false) => Interval::new(0, a.high),
                (false, true) => Interval::new(0, b.high),
                (false, false) => a.union(b).whole_bits(),
            }),
            IntOp::BitOr | IntOp::BitXor => Some(a.union(b).whole_bits()),
            IntOp::Shl => a.corners(b.shift_amounts(), |x, y| x << y),
            IntOp::Shr => a.corners(b.shift_amounts(), |x, y| x >> y),
            IntOp::Pow => {
                let exponent = u32::try_from(b.high.max(0)).ok()?;
                let bound = a.magnitude().max(1).checked_pow(exponent)?;
                Interval::exact(if a.low >= 0 { 0 } else { -bound }, bound)
            }
        }
    }

    /// The range of a function that is monotonic in each argument while the other is held.
    fn corners(self, other: Interval, f: impl Fn(i128, i128) -> i128) -> Option<Interval> {
        let (mut low, mut high) = (i128::MAX, i128::MIN);
        for x in [self.low, self.high] {
            for y in [other.low, other.high] {
                let value = f(x.into(), y.into());
                (low, high) = (low.min(value), high.max(value));
            }
        }
        Interval::exact(low, high)
    }

    fn magnitude(self) -> i128 {
        i128::from(self.low).abs().max(i128::from(self.high).abs())
    }

    fn shift_amounts(self) -> Interval {
        let all = Interval::new(0, 63);
        if self.within(all) { self } else { all }
    }

    /// All integers that need no more two's-complement bits than these do.
    fn whole_bits(self) -> Interval {
        let widest = self.high.max(!self.low).max(0);
        let mask = u64::MAX.checked_shr(widest.leading_zeros()).unwrap_or(0) as i64;
        Interval::new(if self.low < 0 { !mask } else { 0 }, mask)
    }
}
