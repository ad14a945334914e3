//! A compact byte form of declarations and of plans. One byte string costs rustc far less than a
//! tree of constants, so that is what the macro emits.

use crate::DType;

/// A value that can be written as bytes and read back by the same version of this crate.
pub(crate) trait Wire: Sized {
    fn write(&self, bytes: &mut Vec<u8>);
    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self>;
}

/// Seven bits a byte, lowest first; the top bit says that more follow.
impl Wire for u64 {
    fn write(&self, bytes: &mut Vec<u8>) {
        let mut rest = *self;
        while rest >= 0x80 {
            bytes.push(rest as u8 | 0x80);
            rest >>= 7;
        }
        bytes.push(rest as u8);
    }

    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
        let mut value = 0;
        for shift in (0..64).step_by(7) {
            let byte = *bytes.next()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(value);
            }
        }
        None
    }
}

macro_rules! as_u64 {
    ($($ty:ty: $to:expr, $from:expr;)*) => {$(
        impl Wire for $ty {
            fn write(&self, bytes: &mut Vec<u8>) {
                let to: fn($ty) -> u64 = $to;
                to(*self).write(bytes);
            }

            fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
                u64::read(bytes).and_then($from)
            }
        }
    )*};
}

as_u64! {
    usize: |n| n as u64, |n| usize::try_from(n).ok();
    u8: u64::from, |n| u8::try_from(n).ok();
    u32: u64::from, |n| u32::try_from(n).ok();
    i64: |n| n as u64, |n| Some(n as i64);
    f64: f64::to_bits, |n| Some(f64::from_bits(n));
    bool: u64::from, |n| Some(n != 0);
    char: u64::from, |n| char::from_u32(n as u32);
    DType: |dtype| dtype as u64, |n| DType::ALL.get(n as usize).copied();
}

impl<T: Wire> Wire for Vec<T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.len().write(bytes);
        self.iter().for_each(|item| item.write(bytes));
    }

    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
        (0..usize::read(bytes)?).map(|_| T::read(bytes)).collect()
    }
}

impl<T: Wire, const N: usize> Wire for [T; N] {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.iter().for_each(|item| item.write(bytes));
    }

    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
        let items: Option<Vec<T>> = (0..N).map(|_| T::read(bytes)).collect();
        items?.try_into().ok()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.is_some().write(bytes);
        self.iter().for_each(|item| item.write(bytes));
    }

    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
        if bool::read(bytes)? {
            T::read(bytes).map(Some)
        } else {
            Some(None)
        }
    }
}

impl Wire for String {
    fn write(&self, bytes: &mut Vec<u8>) {
        self.chars().collect::<Vec<_>>().write(bytes);
    }

    fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
        Vec::<char>::read(bytes).map(String::from_iter)
    }
}

/// Defines structs with their `Wire` form: the fields in order.
macro_rules! wire_structs {
    ($(
        $(#[$meta:meta])*
        pub struct $name:ident { $($(#[$field_meta:meta])* pub $field:ident: $ty:ty,)* }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name { $($(#[$field_meta])* pub $field: $ty,)* }

        impl Wire for $name {
            fn write(&self, bytes: &mut Vec<u8>) {
                $(self.$field.write(bytes);)*
            }

            fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
                Some(Self { $($field: Wire::read(bytes)?,)* })
            }
        }
    )*};
}

/// Defines enums with their `Wire` form: the variant's number, then its fields. Fields are
/// positional; their names only document them.
macro_rules! wire_enums {
    ($(
        $(#[$meta:meta])*
        pub enum $name:ident {
            $($(#[$variant_meta:meta])* $variant:ident $(($($field:ident: $ty:ty),*))?,)*
        }
    )*) => {$(
        $(#[$meta])*
        #[derive(Clone, Debug, PartialEq)]
        pub enum $name { $($(#[$variant_meta])* $variant $(($($ty),*))?,)* }

        const _: () = {
            enum Tag { $($variant,)* }

            impl Wire for $name {
                fn write(&self, bytes: &mut Vec<u8>) {
                    match self {$(
                        Self::$variant $(($($field),*))? => {
                            (Tag::$variant as u64).write(bytes);
                            $($($field.write(bytes);)*)?
                        }
                    )*}
                }

                fn read(bytes: &mut std::slice::Iter<'_, u8>) -> Option<Self> {
                    let tag = u64::read(bytes)?;
                    $(if tag == Tag::$variant as u64 {
                        return Some(Self::$variant $(($(<$ty>::read(bytes)?),*))?);
                    })*
                    None
                }
            }
        };
    )*};
}

pub(crate) use {wire_enums, wire_structs};
