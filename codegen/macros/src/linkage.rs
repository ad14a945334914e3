//! What ties an item to others: its declaration as data, and the checks that are left to rustc.

use std::collections::HashSet;

use opforge_codegen::front::syntax::Checked;
use proc_macro2::{Literal, Span, TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::Ident;
use syn::spanned::Spanned;

use crate::Context;

/// The `Op` and `Takes` impls of the type `name`, and the checks of what it uses.
pub(crate) fn expand(context: &Context<'_>, name: &Ident) -> TokenStream {
    let glue = &context.glue;
    let decl_type = quote!(&'static ::std::sync::Arc<#glue::codegen::front::decl::Decl>);
    let Some(checked) = context.checked else {
        return quote! {
            impl #glue::Op for #name {
                const INTERFACE: &'static [(u64, u32)] = &[];
                const DEPTH: usize = 1;
                fn decl() -> #decl_type { ::core::unreachable!() }
            }
            impl<const PART: u64, __T> #glue::Takes<PART, __T> for #name {}
        };
    };
    let bytes = Literal::byte_string(&checked.item.to_bytes());
    let links = Vec::from_iter(checked.links.iter().enumerate().map(|(place, path)| {
        format_ident!(
            "__Link{place}",
            span = Span::call_site().located_at(path.span())
        )
    }));
    let aliases = links.iter().zip(&checked.links).map(|(link, path)| {
        let glue = located_at(path.span(), glue.clone());
        quote_spanned!(path.span()=> type #link = #glue::put_op_on_a_fn_to_call_it_from_an_op!(#path);)
    });
    let interface = checked.interface.iter().map(|offer| {
        let (part, kind) = (offer.part.key(), offer.kind.0);
        quote!((#part, #kind))
    });
    let takes = checked.interface.iter().filter_map(|offer| {
        let (part, named) = (offer.part.key(), offer.named.as_ref()?);
        Some(quote!(impl #glue::Takes<#part, #named> for #name {}))
    });
    let discriminants = checked.enums.iter().flat_map(|of| {
        let path = &of.path;
        of.variants
            .iter()
            .map(move |variant| quote!(#path::#variant as i64))
    });
    let checks = checks(glue, checked, &links, name);
    quote! {
        #(#aliases)*
        impl #glue::Op for #name {
            const INTERFACE: &'static [(u64, u32)] = &[#(#interface),*];
            const DEPTH: usize = #glue::depth_above(&[#(<#links as #glue::Op>::DEPTH),*]);

            fn decl() -> #decl_type {
                static __DECL: #glue::StaticDecl = #glue::StaticDecl::new(
                    #bytes,
                    &[#(<#links as #glue::Op>::decl),*],
                    &[#(#discriminants),*],
                );
                __DECL.get()
            }
        }
        #(#takes)*
        #checks
    }
}

fn checks(glue: &TokenStream, checked: &Checked, links: &[Ident], name: &Ident) -> TokenStream {
    let mut checks = TokenStream::new();
    let mut seen = HashSet::new();
    for expectation in &checked.expectations {
        let (wanted, span) = (&expectation.wanted, expectation.span);
        let (link, part, kind) = (&links[expectation.link], wanted.part.key(), wanted.kind.0);
        if seen.insert((expectation.link, part, kind)) {
            let message = &expectation.message;
            let refuse = quote_spanned!(span=> ::core::panic!("{}", #message));
            checks.extend(quote! {
                if !#glue::offers(<#link as #glue::Op>::INTERFACE, #part, #kind) { #refuse }
            });
        }
        if let Some(named) = &wanted.named {
            checks.extend(located_at(
                span,
                quote!(#glue::takes::<#link, #part, #named>();),
            ));
        }
    }
    for choice in &checked.matches {
        let (path, variants) = (&checked.enums[choice.of].path, &choice.variants);
        let value = Ident::new("value", Span::mixed_site().located_at(choice.span));
        checks.extend(quote!(let _ = |#value: #path| match #value { #(#path::#variants => {})* };));
    }
    for pair in &checked.same_enums {
        let [first, second] = pair.map(|of| &checked.enums[of].path);
        let value = Ident::new("value", Span::mixed_site().located_at(second.span()));
        checks.extend(quote!(let _ = |#value: #second| -> #first { #value };));
    }
    if checks.is_empty() {
        return checks;
    }
    quote! {
        #[allow(clippy::all, clippy::pedantic, unreachable_patterns)]
        const _: usize = { #checks <#name as #glue::Op>::DEPTH };
    }
}

/// The same tokens, whose errors are reported at `span`.
fn located_at(span: Span, tokens: TokenStream) -> TokenStream {
    let moved = tokens.into_iter().map(|mut token: TokenTree| {
        token.set_span(token.span().located_at(span));
        token
    });
    moved.collect()
}
