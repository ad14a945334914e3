//! Ops: the function, and the type that has `call` and `vjp`.
//!
//! The Rust signature is read from the syntax alone, so that an op with an error keeps it.

use opforge_codegen::DType;
use opforge_codegen::front::syntax::{TensorSyntax, strip_mut, strip_option, type_ident};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{ToTokens, format_ident, quote};
use syn::{Ident, Type};

use crate::types::{push_argument, scalar_type};
use crate::{Context, linkage};

struct Signature<'a> {
    context: &'a Context<'a>,
    function: &'a syn::ItemFn,
    /// Each type parameter, and the name of its bound.
    types: Vec<(&'a Ident, &'static str)>,
    params: Vec<Param<'a>>,
    outputs: Vec<Element<'a>>,
}

struct Param<'a> {
    name: Ident,
    ty: &'a Type,
    optional: bool,
    mutable: bool,
    /// `None` unless it is a tensor.
    element: Option<Element<'a>>,
}

struct Element<'a> {
    ty: TokenStream,
    param: Option<&'a Ident>,
    has_gradient: bool,
}

pub(crate) fn expand(context: &Context<'_>, function: &syn::ItemFn) -> TokenStream {
    let (name, vis, attrs) = (&function.sig.ident, &function.vis, &function.attrs);
    let signature = Signature::read(context, function);
    let (linkage, imports) = (linkage::expand(context, name), signature.use_imports());
    let lints = quote! {
        #[allow(dead_code, non_camel_case_types, non_snake_case, clippy::all, clippy::pedantic)]
    };
    if signature.outputs.is_empty() && !signature.writes() {
        return quote! {
            #(#attrs)* #lints #vis enum #name {}
            #lints const _: () = { #linkage };
        };
    }
    let summary = format!("The lazy call and the gradients of [`{name}()`].");
    let (run, call, vjp) = (signature.run(), signature.call(), signature.vjp());
    let adapters = signature.for_adapters();
    quote! {
        #(#attrs)* #lints #run

        #[doc = #summary]
        #lints #vis enum #name {}

        #lints const _: () = { #call #vjp #adapters #linkage #imports };
    }
}

impl<'a> Signature<'a> {
    fn read(context: &'a Context<'a>, function: &'a syn::ItemFn) -> Self {
        let types = function.sig.generics.type_params().map(|param| {
            let written = match param.bounds.first() {
                Some(syn::TypeParamBound::Trait(bound)) => bound.path.segments.last(),
                _ => None,
            };
            let is_written = |name: &&str| written.is_some_and(|last| last.ident == name);
            (
                &param.ident,
                ["Float", "Int"]
                    .into_iter()
                    .find(is_written)
                    .unwrap_or("Element"),
            )
        });
        let mut signature = Signature {
            context,
            function,
            types: types.collect(),
            params: Vec::new(),
            outputs: Vec::new(),
        };
        for (place, input) in function.sig.inputs.iter().enumerate() {
            let syn::FnArg::Typed(input) = input else {
                continue;
            };
            let (inner, optional) = strip_option(&input.ty);
            let (inner, mutable) = strip_mut(inner);
            let is_new = |name: &Ident| signature.params.iter().all(|other| other.name != *name);
            signature.params.push(Param {
                name: match &*input.pat {
                    syn::Pat::Ident(name) if is_new(&name.ident) => name.ident.clone(),
                    _ => format_ident!("__param{place}"),
                },
                ty: &input.ty,
                optional,
                mutable,
                element: TensorSyntax::parse(inner).map(|tensor| signature.element(tensor.elem)),
            });
        }
        if let syn::ReturnType::Type(_, returns) = &function.sig.output
            && let Ok(Some(outputs)) = TensorSyntax::list(returns)
        {
            signature.outputs = outputs
                .iter()
                .map(|output| signature.element(output.elem))
                .collect();
        }
        signature
    }

    fn element(&self, ty: &Type) -> Element<'a> {
        let written = type_ident(ty);
        if let Some(&(param, bound)) = self.types.iter().find(|(param, _)| Some(*param) == written)
        {
            return Element {
                ty: quote!(#param),
                param: Some(param),
                has_gradient: bound != "Int",
            };
        }
        // An unknown type has been reported; any other will do in its place.
        let dtype = written.and_then(|name| DType::from_name(&name.to_string()));
        let dtype = dtype.unwrap_or(DType::F32);
        let (root, name) = (&self.context.root, format_ident!("{}", dtype.name()));
        Element {
            ty: match dtype {
                DType::F16 | DType::BF16 | DType::F8E4M3 | DType::F8E5M2 => quote!(#root::#name),
                _ => quote!(::core::primitive::#name),
            },
            param: None,
            has_gradient: dtype.is_float(),
        }
    }

    fn writes(&self) -> bool {
        self.params
            .iter()
            .any(|param| param.mutable && param.element.is_some())
    }

    fn generics(&self) -> TokenStream {
        let root = &self.context.root;
        let bounded = self.types.iter().map(|(param, bound)| {
            let bound = format_ident!("{bound}");
            quote!(#param: #root::#bound)
        });
        quote!(#(#bounded),*)
    }

    /// The type of a parameter, given that of a tensor.
    fn param_type(param: &Param<'_>, tensor: impl Fn(&Element<'_>) -> TokenStream) -> TokenStream {
        match param.element.as_ref().map(tensor) {
            Some(tensor) if param.optional => quote!(::core::option::Option<#tensor>),
            Some(tensor) => tensor,
            None => scalar_type(param.ty),
        }
    }

    fn inputs(&self, lifetime: &TokenStream) -> TokenStream {
        let root = &self.context.root;
        let each = self.params.iter().map(|param| {
            let view = |Element { ty, .. }: &Element<'_>| match param.mutable {
                true => quote!(&#lifetime mut dyn #root::AsViewMut<#ty>),
                false => quote!(&#lifetime dyn #root::AsView<#ty>),
            };
            let (name, ty) = (&param.name, Self::param_type(param, view));
            quote!(#name: #ty,)
        });
        each.collect()
    }

    fn result(&self) -> TokenStream {
        let root = &self.context.root;
        let tensors = self
            .outputs
            .iter()
            .map(|Element { ty, .. }| quote!(#root::Tensor<#ty>));
        match self.outputs.len() {
            1 => tensors.collect(),
            _ => quote!((#(#tensors),*)),
        }
    }

    /// `body`, unless the op has an error.
    fn body(&self, body: TokenStream) -> TokenStream {
        let names = self.params.iter().map(|param| &param.name);
        match self.context.checked {
            Some(_) => body,
            None => quote!(#(let _ = #names;)* ::core::unreachable!()),
        }
    }

    fn forwarded_call(&self) -> TokenStream {
        let name = &self.function.sig.ident;
        let types = self.types.iter().map(|(param, _)| param);
        let names = self.params.iter().map(|param| &param.name);
        quote!(#name::call::<#(#types),*>(#(#names),*))
    }

    fn run(&self) -> TokenStream {
        let (root, vis, name) = (
            &self.context.root,
            &self.function.vis,
            &self.function.sig.ident,
        );
        let (generics, inputs, result) = (self.generics(), self.inputs(&quote!()), self.result());
        let call = self.forwarded_call();
        quote! {
            #vis fn #name<#generics>(#inputs) -> #root::Result<#result> { #call.run() }
        }
    }

    fn call(&self) -> TokenStream {
        let Context { root, glue, .. } = self.context;
        let (vis, name) = (&self.function.vis, &self.function.sig.ident);
        let (generics, inputs, result) = (self.generics(), self.inputs(&quote!('a)), self.result());
        let types = self.types.iter().map(|(param, _)| param);
        let formals = self
            .context
            .checked
            .iter()
            .flat_map(|checked| &checked.item.formals);
        let args = formals
            .zip(&self.params)
            .map(|(formal, param)| push_argument(glue, formal, &param.name));
        let body = self.body(quote! {
            let __decl = <Self as #glue::Op>::decl();
            let __args = &mut ::std::vec::Vec::with_capacity(__decl.params().len());
            #(#args)*
            #glue::call(__decl, &[#(#glue::dtype_of::<#types>()),*], ::core::mem::take(__args))
        });
        quote! {
            impl #name {
                /// The op with these arguments, not yet run.
                #vis fn call<'a, #generics>(#inputs) -> #root::Call<'a, #result> { #body }
            }
        }
    }

    fn vjp(&self) -> Option<TokenStream> {
        let Context { root, glue, .. } = self.context;
        let (vis, name) = (&self.function.vis, &self.function.sig.ident);
        let (mut fields, mut values, mut used) = (vec![], vec![], vec![]);
        for param in &self.params {
            let Some(element) = param
                .element
                .as_ref()
                .filter(|element| element.has_gradient)
            else {
                continue;
            };
            let (name, text) = (
                &param.name,
                syn::ext::IdentExt::unraw(&param.name).to_string(),
            );
            let call =
                |Element { ty, .. }: &Element<'_>| quote!(#root::Call<'a, #root::Tensor<#ty>>);
            let (ty, doc) = (
                Self::param_type(param, call),
                format!("The gradient of `{text}`."),
            );
            let method = if param.optional {
                quote!(optional_gradient)
            } else {
                quote!(gradient)
            };
            fields.push(quote!(#[doc = #doc] pub #name: #ty));
            values.push(quote!(#name: __vjp.#method(#glue::place_of::<Self>(#text))));
            used.extend(element.param.filter(|param| !used.contains(param)));
        }
        let (mut cotangent_inputs, mut cotangents) = (vec![], vec![]);
        for (
            place,
            Element {
                ty, has_gradient, ..
            },
        ) in self.outputs.iter().enumerate()
        {
            let suffix = if self.outputs.len() > 1 {
                place.to_string()
            } else {
                String::new()
            };
            let name = Ident::new(&format!("cotangent{suffix}"), Span::mixed_site());
            cotangent_inputs
                .extend(has_gradient.then(|| quote!(#name: &'a dyn #root::AsView<#ty>)));
            cotangents.push(match has_gradient {
                true => quote!(::core::option::Option::Some(#glue::view(#name))),
                false => quote!(::core::option::Option::None),
            });
        }
        if fields.is_empty() || cotangent_inputs.is_empty() || self.writes() {
            return None;
        }
        let (generics, inputs, call) = (
            self.generics(),
            self.inputs(&quote!('a)),
            self.forwarded_call(),
        );
        let names = self
            .params
            .iter()
            .filter(|param| param.element.as_ref().is_some_and(|e| e.has_gradient));
        let names: Vec<_> = names.map(|param| format!("`{}`", param.name)).collect();
        let doc = format!(
            "The gradients, given a cotangent for each output that is not of integers. The result \
             has one lazy call for each of {}; only those that are run are computed.",
            names.join(", ")
        );
        Some(quote! {
            /// One lazy call for each input that has a gradient.
            #[derive(Debug)]
            #[must_use = "a gradient is computed only when its call is run"]
            #vis struct __Gradients<'a, #(#used),*> { #(#fields),* }

            impl #name {
                #[doc = #doc]
                #vis fn vjp<'a, #generics>(#inputs #(#cotangent_inputs),*) -> __Gradients<'a, #(#used),*> {
                    let __vjp = #glue::Vjp::new(#call, ::std::vec![#(#cotangents),*]);
                    __Gradients { #(#values),* }
                }
            }
        })
    }

    /// The `TensorOp` and `Accepts` impls, by which another library's tensors, `__X`, and its
    /// variables, `__M`, fill a call.
    fn for_adapters(&self) -> TokenStream {
        let (glue, name) = (&self.context.glue, &self.function.sig.ident);
        let names = self.params.iter().map(|param| &param.name);
        let types = self.params.iter().map(|param| {
            Self::param_type(param, |_| {
                if param.mutable {
                    quote!(__M)
                } else {
                    quote!(__X)
                }
            })
        });
        let formals = (self.context.checked.iter()).flat_map(|checked| &checked.item.formals);
        let args = formals.zip(&self.params).map(|(formal, param)| {
            let value = &param.name;
            match param.element {
                Some(_) if param.mutable => {
                    quote!(__tensors.extend(#glue::set_aside::<__X>(__read(#value), __args));)
                }
                Some(_) => quote!(__tensors.extend(#glue::set_aside::<__X>(#value, __args));),
                None => push_argument(glue, formal, value),
            }
        });
        let body = self.body(quote! {
            let __tensors = &mut ::std::vec::Vec::new();
            #(#args)*
            ::core::mem::take(__tensors)
        });
        let tuple = quote!((#(#types,)*));
        let result_types = self.outputs.iter().map(|_| quote!(__X));
        let results = self.outputs.iter().map(|_| quote!(__next()));
        quote! {
            #[allow(unused_parens)]
            impl #glue::TensorOp for #name {
                type Results<__X> = (#(#result_types),*);
                fn results<__X>(__next: &mut dyn ::core::ops::FnMut() -> __X) -> Self::Results<__X> {
                    (#(#results),*)
                }
            }
            impl<__X, __M> #glue::Accepts<#tuple, __X, __M> for #name {
                fn spread(
                    __given: #tuple,
                    __args: &mut ::std::vec::Vec<#glue::Argument<'static>>,
                    __read: fn(__M) -> __X,
                ) -> ::std::vec::Vec<(::core::primitive::usize, __X)> {
                    let (#(#names,)*) = __given;
                    #body
                }
            }
        }
    }

    /// The expansion names `Float` or `f16` by its full path, so importing it is optional. This
    /// mentions each as it was written, so that an import does not count as unused.
    fn use_imports(&self) -> TokenStream {
        let glue = &self.context.glue;
        let params = self.function.sig.generics.type_params();
        let bounds = params
            .flat_map(|param| &param.bounds)
            .filter(|_| self.context.checked.is_some());
        let mut halves = Vec::new();
        let mut pending = vec![self.function.to_token_stream()];
        while let Some(tokens) = pending.pop() {
            for token in tokens {
                match token {
                    TokenTree::Group(group) => pending.push(group.stream()),
                    TokenTree::Ident(name)
                        if ["f16", "bf16", "f8e4m3", "f8e5m2"]
                            .iter()
                            .any(|ours| name == ours) =>
                    {
                        halves.push(name)
                    }
                    _ => {}
                }
            }
        }
        let (bare, qualified): (Vec<_>, Vec<_>) = bounds.partition(
            |bound| matches!(bound, syn::TypeParamBound::Trait(bound) if bound.path.get_ident().is_some()),
        );
        quote! {
            fn __qualified<__T: #(#qualified +)*>() {}
            #[allow(unused_imports)]
            const _: () = {
                use self::*;
                use #glue::names::*;
                fn __bare<__T: #(#bare +)*>(_: (#(#halves,)*)) {}
            };
        }
    }
}
