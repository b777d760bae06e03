//! The macros that the crate `twill-mpi` exports, and documents.

mod data;
mod test;

use proc_macro::TokenStream;
use syn::{Error, parse_macro_input};

/// Implements `twill::Data` for a struct, or for an enum without fields.
#[proc_macro_derive(Data)]
pub fn derive_data(input: TokenStream) -> TokenStream {
    data::derive(parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

/// Makes a function of the world communicator a test that runs on several ranks.
#[proc_macro_attribute]
pub fn test(arguments: TokenStream, function: TokenStream) -> TokenStream {
    test::expand(arguments.into(), parse_macro_input!(function))
        .unwrap_or_else(Error::into_compile_error)
        .into()
}
