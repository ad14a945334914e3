//! The Rust types of an op's scalars, and their way into untyped values.

use opforge_codegen::front::decl::ScalarType;
use opforge_codegen::front::decl::tree::{Formal, FormalType};
use opforge_codegen::front::syntax::{strip_option, type_ident, ungroup_type};
use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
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

/// The statement that appends `value`, the argument for `formal`, to `__args`.
pub(crate) fn push_argument(
    glue: &TokenStream,
    formal: &Formal,
    value: &impl ToTokens,
) -> TokenStream {
    let argument = match formal.ty {
        FormalType::Options(_) => return quote!(#glue::Options::push_fields(#value, __args);),
        FormalType::Tensor(_) if formal.optional => quote!(#glue::optional_tensor(#value)),
        FormalType::Tensor(_) if formal.mutable => quote!(#glue::mutable_tensor(#value)),
        FormalType::Tensor(_) => quote!(#glue::tensor(#value)),
        FormalType::Scalar(ScalarType::Enum(_), array_len) => {
            // An array and an `Option` both have `map`.
            let layers = usize::from(array_len.is_some()) + usize::from(formal.optional);
            let convert = quote!(#glue::Value::Variant(__value as i64));
            let convert =
                (0..layers).fold(convert, |inner, _| quote!(__value.map(|__value| #inner)));
            quote!({ let __value = #value; #glue::scalar(#convert) })
        }
        FormalType::Scalar(..) => quote!(#glue::scalar(#value)),
    };
    quote!(__args.push(#argument);)
}
