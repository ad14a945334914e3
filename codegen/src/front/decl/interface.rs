//! What an item offers to the ops that use it, in a form that `const` evaluation can check. The
//! macro sees one item at a time, so it leaves these checks to rustc.

/// A set of types, as bits: which classes, whether inside an `Option`, and a range of counts. The
/// count is a tensor's rank, an array's length plus one, or zero for a scalar.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kind(pub u32);

impl Kind {
    pub const INT: u32 = 1 << 0;
    pub const REAL: u32 = 1 << 1;
    pub const BOOL: u32 = 1 << 2;
    pub const ENUM: u32 = 1 << 3;
    pub const OPTIONS: u32 = 1 << 4;
    pub const FLOAT_TENSOR: u32 = 1 << 5;
    pub const INT_TENSOR: u32 = 1 << 6;
    pub const BOOL_TENSOR: u32 = 1 << 7;
    pub const ANY_TENSOR: u32 = Self::FLOAT_TENSOR | Self::INT_TENSOR | Self::BOOL_TENSOR;
    pub const TUPLE: u32 = 1 << 8;
    pub const ANY_CLASS: u32 = 0x1ff;

    pub const PLAIN: u32 = 1 << 9;
    pub const OPTIONAL: u32 = 1 << 10;
    pub const ANY_WRAPPING: u32 = Self::PLAIN | Self::OPTIONAL;

    /// Counts past 255 are all alike.
    pub fn new(classes: u32, wrapping: u32, least: usize, most: usize) -> Kind {
        Kind(classes | wrapping | (least.min(255) as u32) << 16 | (most.min(255) as u32) << 24)
    }

    /// A bare number, such as that of the parameters.
    pub fn count(count: usize) -> Kind {
        Kind::new(Self::ANY_CLASS, Self::ANY_WRAPPING, count, count)
    }

    pub fn wrapped(self, wrapping: u32) -> Kind {
        Kind(self.0 & !Self::ANY_WRAPPING | wrapping)
    }

    const fn overlaps(self, other: Kind) -> bool {
        let [_, _, least, most] = self.0.to_le_bytes();
        let [_, _, other_least, other_most] = other.0.to_le_bytes();
        let common = self.0 & other.0;
        common & Self::ANY_CLASS != 0
            && common & Self::ANY_WRAPPING != 0
            && least <= other_most
            && other_least <= most
    }
}

/// Whether `interface`, a list of parts and their [`Kind`]s, has `part` with a type in `kind`.
/// The empty interface of an item with an error offers anything, so that no further errors follow.
pub const fn offers(interface: &[(u64, u32)], part: u64, kind: u32) -> bool {
    let mut place = 0;
    while place < interface.len() {
        if interface[place].0 == part {
            return Kind(interface[place].1).overlaps(Kind(kind));
        }
        place += 1;
    }
    interface.is_empty()
}

/// A part of an item that another can rely on.
#[derive(Clone, Debug, PartialEq, Hash)]
pub enum Part {
    /// How many parameters an op has.
    Params,
    /// An op's parameter, or one of an option struct's `new`.
    Param(usize),
    TypeParams,
    /// How many tensors an op gives.
    Outputs,
    Output(usize),
    /// What a scalar op gives.
    Value,
    /// If that is a tuple, how many items it has, and each of them.
    Items,
    Item(usize),
    /// That the item is an option struct.
    Fields,
    /// How many parameters an option struct's `new` has.
    New,
    Field(String),
    Setter(String),
}

impl Part {
    /// The number that stands for this part in an interface.
    pub fn key(&self) -> u64 {
        use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
        BuildHasherDefault::<DefaultHasher>::new().hash_one(self)
    }
}
