//! The Rust types of an op's scalars, and their way into untyped values.

use opforge_codegen::decl::ScalarType;
use opforge_codegen::decl::tree::{Formal, FormalType};
use opforge_codegen::syntax::{strip_option, type_ident, ungroup_type};
use proc_macro2::TokenStream;
use quote::quote;
use syn::Type;

/// The type as written, except that `real` is `f64`.
pub(crate) fn scalar_type(ty: &Type) -> TokenStream {
    match (strip_option(ty), ungroup_type(ty)) {
        ((inner, true), _) => {
            let inner = scalar_type(inner);
            quote!(::core::option::Option<#inner>)
        }
        (_, Type::Array(array)) => {
            let (item, len) = (scalar_type(&array.elem), &array.len);
            quote!([#item; #len])
        }
        _ if type_ident(ty).is_some_and(|name| name == "real") => quote!(f64),
        _ => quote!(#ty),
    }
}

/// The statement that gives `value`, the argument for `formal`, to the receiver `__to`.
pub(crate) fn spread(glue: &TokenStream, formal: &Formal, value: &TokenStream) -> TokenStream {
    let value = match formal.ty {
        FormalType::Tensor(_) if formal.optional => return quote!(__to.tensor(#value);),
        FormalType::Tensor(_) => return quote!(__to.tensor(::core::option::Option::Some(#value));),
        FormalType::Options(_) => return quote!(#glue::Options::spread(#value, __to);),
        FormalType::Scalar(ScalarType::Enum(_), array_len) => {
            // An array and an `Option` both have `map`.
            let layers = usize::from(array_len.is_some()) + usize::from(formal.optional);
            let convert = quote!(#glue::Value::Variant(__value as i64));
            let convert =
                (0..layers).fold(convert, |inner, _| quote!(__value.map(|__value| #inner)));
            quote!({ let __value = #value; #convert })
        }
        FormalType::Scalar(..) => value.clone(),
    };
    quote!(__to.value(#glue::Scalar::into_value(#value));)
}
