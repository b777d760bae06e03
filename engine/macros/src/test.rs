//! `#[twill::test]`.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Expr, ItemFn, Result, parse::Parser, parse_quote};

pub fn expand(arguments: TokenStream, mut function: ItemFn) -> Result<TokenStream> {
    let (mut ranks, mut seconds): (Expr, Expr) = (parse_quote!(2), parse_quote!(60));
    let parser = syn::meta::parser(|argument| {
        match argument.path.get_ident().map(ToString::to_string).as_deref() {
            Some("ranks") => ranks = argument.value()?.parse()?,
            Some("timeout") => seconds = argument.value()?.parse()?,
            _ => return Err(argument.error("the arguments are `ranks` and `timeout`")),
        }
        Ok(())
    });
    parser.parse2(arguments)?;
    let ranks = if let Expr::Array(_) = ranks { quote!(#ranks) } else { quote!([#ranks]) };
    let (attributes, name) = (std::mem::take(&mut function.attrs), &function.sig.ident);
    Ok(quote! {
        #[::core::prelude::v1::test]
        #(#attributes)*
        fn #name() {
            #function
            let path = concat!(module_path!(), "::", stringify!(#name));
            ::twill::testing::run(path, &#ranks, #seconds, #name);
        }
    })
}
