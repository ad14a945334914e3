//! The types of the language, and their unification. Unknowns arise from helpers' parameters and
//! from other items, whose signatures the checker cannot see.

use std::collections::BTreeSet;
use std::rc::Rc;

use crate::front::decl::Elem;
use crate::front::decl::tree::{Link, Slot};

#[derive(Clone, Debug)]
pub(super) enum Ty {
    Unknown(usize),
    Int,
    Real,
    Bool,
    /// An element of the type parameter at this place, whose bound is `Element`.
    Opaque(usize),
    /// The enum's name, and its place in the item.
    Enum(Rc<str>, usize),
    Options(Link),
    Tuple(Rc<[Ty]>),
    Array(Rc<Ty>, Option<usize>),
    Option(Rc<Ty>),
    Tensor(Rc<TensorTy>),
    /// The sizes that `..B` binds.
    Sizes,
    /// The indices that `..b` binds.
    Indices(Rc<Rank>),
    Helper(Rc<[Ty]>, Rc<Ty>),
}

#[derive(Debug)]
pub(super) struct TensorTy {
    pub elem: Elem,
    pub axes: Vec<AxisTy>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AxisTy {
    Whole,
    Product(usize),
    Group(Slot),
}

/// A number of axes: some single ones, and some groups.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Rank {
    pub single: usize,
    /// Sorted.
    pub groups: Vec<Slot>,
}

impl Rank {
    pub fn of(axes: &[AxisTy]) -> Rank {
        let mut rank = Rank::default();
        for axis in axes {
            match *axis {
                AxisTy::Group(slot) => rank.groups.push(slot),
                _ => rank.single += 1,
            }
        }
        rank.groups.sort_unstable();
        rank
    }

    pub fn add(&mut self, other: &Rank) {
        self.single += other.single;
        self.groups.extend(&other.groups);
        self.groups.sort_unstable();
    }

    /// Whether the two are meant to differ. Distinct groups may well have one length.
    pub fn conflicts_with(&self, other: &Rank) -> bool {
        if self.groups == other.groups {
            self.single != other.single
        } else {
            self.groups.is_empty() || other.groups.is_empty()
        }
    }
}

/// A set of types that an unknown may turn out to be.
pub(super) type Classes = u8;
pub(super) const INT: Classes = 1;
pub(super) const REAL: Classes = 2;
pub(super) const BOOL: Classes = 4;
pub(super) const ENUM: Classes = 8;
pub(super) const OPAQUE: Classes = 16;
pub(super) const TUPLE: Classes = 32;
pub(super) const COMPOUND: Classes = 64;
pub(super) const SCALAR: Classes = INT | REAL | BOOL | ENUM | OPAQUE;
pub(super) const ANY: Classes = SCALAR | TUPLE | COMPOUND;

enum Unknown {
    Open(Classes),
    Solved(Ty),
}

pub(super) struct Unifier {
    unknowns: Vec<Unknown>,
    /// Steps left. Tuples of tuples can double in size with each `let`.
    fuel: usize,
    /// The enums that were unified for their last names, though their paths differ.
    pub same_enums: BTreeSet<[usize; 2]>,
}

impl Unifier {
    pub fn new() -> Self {
        Self {
            unknowns: Vec::new(),
            fuel: 1 << 20,
            same_enums: BTreeSet::new(),
        }
    }

    pub fn exhausted(&self) -> bool {
        self.fuel == 0
    }

    fn step(&mut self) -> bool {
        self.fuel = self.fuel.saturating_sub(1);
        !self.exhausted()
    }

    pub fn fresh(&mut self, classes: Classes) -> Ty {
        self.unknowns.push(Unknown::Open(classes));
        Ty::Unknown(self.unknowns.len() - 1)
    }

    /// The type with its outermost unknown replaced by what is known of it.
    pub fn resolve(&self, ty: &Ty) -> Ty {
        let mut ty = ty;
        while let Ty::Unknown(id) = ty
            && let Unknown::Solved(solved) = &self.unknowns[*id]
        {
            ty = solved;
        }
        ty.clone()
    }

    /// Whether two unknowns have been unified.
    pub fn are_one(&self, a: &Ty, b: &Ty) -> bool {
        match (self.resolve(a), self.resolve(b)) {
            (Ty::Unknown(a), Ty::Unknown(b)) => a == b,
            (Ty::Tuple(a), Ty::Tuple(b)) => Rc::ptr_eq(&a, &b),
            _ => false,
        }
    }

    pub fn classes(&self, ty: &Ty) -> Classes {
        match self.resolve(ty) {
            Ty::Unknown(id) => match self.unknowns[id] {
                Unknown::Open(classes) => classes,
                Unknown::Solved(_) => unreachable!("resolved above"),
            },
            Ty::Int => INT,
            Ty::Real => REAL,
            Ty::Bool => BOOL,
            Ty::Enum(..) => ENUM,
            Ty::Opaque(_) => OPAQUE,
            Ty::Tuple(_) => TUPLE,
            _ => COMPOUND,
        }
    }

    /// Narrows `ty` to `classes`; false if it is none of them.
    pub fn restrict(&mut self, ty: &Ty, classes: Classes) -> bool {
        let left = self.classes(ty) & classes;
        if let Ty::Unknown(id) = self.resolve(ty)
            && left != 0
        {
            self.unknowns[id] = match left {
                INT => Unknown::Solved(Ty::Int),
                REAL => Unknown::Solved(Ty::Real),
                BOOL => Unknown::Solved(Ty::Bool),
                _ => Unknown::Open(left),
            };
        }
        left != 0
    }

    pub fn unify(&mut self, a: &Ty, b: &Ty) -> bool {
        if !self.step() {
            return false;
        }
        match (self.resolve(a), self.resolve(b)) {
            (Ty::Unknown(a), Ty::Unknown(b)) if a == b => true,
            // The newer unknown points at the older, which keeps the chains short.
            (Ty::Unknown(a), Ty::Unknown(b)) => self.solve(a.max(b), Ty::Unknown(a.min(b))),
            (Ty::Unknown(id), other) | (other, Ty::Unknown(id)) => self.solve(id, other),
            (Ty::Int, Ty::Int) | (Ty::Real, Ty::Real) | (Ty::Bool, Ty::Bool) => true,
            (Ty::Opaque(a), Ty::Opaque(b)) | (Ty::Options(a), Ty::Options(b)) => a == b,
            (Ty::Enum(a, one), Ty::Enum(b, other)) => {
                if a == b && one != other {
                    self.same_enums.insert([one.min(other), one.max(other)]);
                }
                a == b
            }
            (Ty::Tuple(a), Ty::Tuple(b)) => {
                a.len() == b.len() && a.iter().zip(b.iter()).all(|(a, b)| self.unify(a, b))
            }
            (Ty::Array(a, a_len), Ty::Array(b, b_len)) => {
                a_len.zip(b_len).is_none_or(|(a, b)| a == b) && self.unify(&a, &b)
            }
            (Ty::Option(a), Ty::Option(b)) => self.unify(&a, &b),
            (Ty::Tensor(a), Ty::Tensor(b)) => a.elem == b.elem && a.axes == b.axes,
            _ => false,
        }
    }

    fn solve(&mut self, id: usize, ty: Ty) -> bool {
        let fits = !self.occurs(id, &ty) && self.restrict(&ty, self.classes(&Ty::Unknown(id)));
        if fits {
            self.unknowns[id] = Unknown::Solved(ty);
        }
        fits
    }

    fn occurs(&mut self, id: usize, ty: &Ty) -> bool {
        !self.step()
            || match self.resolve(ty) {
                Ty::Unknown(other) => other == id,
                Ty::Tuple(items) => items.iter().any(|item| self.occurs(id, item)),
                Ty::Array(item, _) | Ty::Option(item) => self.occurs(id, &item),
                _ => false,
            }
    }
}

pub(super) fn describe_classes(classes: Classes) -> String {
    if classes & (COMPOUND | TUPLE) != 0 {
        return "a value".to_owned();
    }
    let names = [
        (INT, "an integer"),
        (REAL, "a real"),
        (BOOL, "a bool"),
        (ENUM, "an enum"),
    ];
    let present = names.iter().filter(|(class, _)| classes & class != 0);
    let present: Vec<_> = present.map(|(_, name)| *name).collect();
    match present.is_empty() {
        true => "an element".to_owned(),
        false => present.join(" or "),
    }
}
