//! Option structs: the struct itself, `new`, and one method for each field.

use opforge_codegen::front::syntax::strip_option;
use proc_macro2::TokenStream;
use quote::quote;

use crate::types::{push_argument, scalar_type};
use crate::{Context, linkage};

pub(crate) fn expand(context: &Context<'_>, options: &syn::ItemStruct) -> TokenStream {
    let (glue, name, vis, attrs) = (&context.glue, &options.ident, &options.vis, &options.attrs);
    let (mut fields, mut required, mut starts, mut setters) = (vec![], vec![], vec![], vec![]);
    for field in &options.fields {
        let Some(ident) = &field.ident else { continue };
        let (defaults, attrs): (Vec<_>, Vec<_>) = field
            .attrs
            .iter()
            .partition(|attr| attr.path().is_ident("default"));
        let (inner, optional) = strip_option(&field.ty);
        let (ty, inner, field_vis) = (scalar_type(&field.ty), scalar_type(inner), &field.vis);
        let default = defaults
            .first()
            .and_then(|attr| attr.meta.require_list().ok());
        let (start, note) = match default.map(|list| &list.tokens) {
            Some(_) if context.checked.is_none() => (quote!(::core::unreachable!()), String::new()),
            Some(value) => (value.clone(), format!("The default is `{value}`.")),
            None if optional => (quote!(::core::option::Option::None), String::new()),
            None => {
                required.push(quote!(#ident: #ty));
                (quote!(#ident), "Replaces what `new` was given.".to_owned())
            }
        };
        let value = match optional {
            true => quote!(::core::option::Option::Some(#ident)),
            false => quote!(#ident),
        };
        let docs = attrs.iter().filter(|attr| attr.path().is_ident("doc"));
        fields.push(quote!(#(#attrs)* #field_vis #ident: #ty));
        starts.push(quote!(#ident: #start));
        setters.push(quote! {
            #(#docs)*
            #[doc = ""]
            #[doc = #note]
            #[must_use]
            #vis const fn #ident(mut self, #ident: #inner) -> Self {
                self.#ident = #value;
                self
            }
        });
    }
    let default = required.is_empty().then(
        || quote!(impl ::core::default::Default for #name { fn default() -> Self { Self::new() } }),
    );
    let formals = context
        .checked
        .iter()
        .flat_map(|checked| &checked.item.formals);
    let pushes = formals.zip(&options.fields).map(|(formal, field)| {
        let ident = &field.ident;
        push_argument(glue, formal, &quote!(self.#ident))
    });
    let linkage = linkage::expand(context, name);
    quote! {
        #(#attrs)*
        #[allow(dead_code)]
        #vis struct #name { #(#fields),* }

        #[allow(dead_code, unreachable_code, clippy::all, clippy::pedantic)]
        const _: () = {
            impl #name {
                /// Takes the options that have no default.
                #[must_use]
                #vis const fn new(#(#required),*) -> Self {
                    Self { #(#starts),* }
                }
                #(#setters)*
            }
            #default
            impl #glue::Options for #name {
                fn push_fields(self, __args: &mut ::std::vec::Vec<#glue::Argument<'_>>) { #(#pushes)* }
            }
            #linkage
        };
    }
}
