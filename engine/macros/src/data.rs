//! `#[derive(Data)]`. A value is packed as its fields in order, with no padding.

use proc_macro2::TokenStream;
use quote::quote;
use syn::{Data, DataEnum, DeriveInput, Error, Fields, Result, Type, parse_quote};

/// The expressions for a type's `SIZE`, for packing `value` to `out`, and for unpacking from `bytes`.
struct Parts {
    size: TokenStream,
    pack: TokenStream,
    unpack: TokenStream,
}

pub fn derive(mut input: DeriveInput) -> Result<TokenStream> {
    let Parts { size, pack, unpack } = match &input.data {
        Data::Struct(it) => of_struct(&it.fields),
        Data::Enum(it) if it.variants.iter().all(|it| it.fields.is_empty()) => of_enum(it),
        _ => {
            let reason = "only a struct or an enum without fields is `Data`; use `send_object`";
            return Err(Error::new_spanned(&input.ident, reason));
        }
    };
    input.generics.type_params_mut().for_each(|it| it.bounds.push(parse_quote!(::twill::Data)));
    let (name, (generics, arguments, bounds)) = (&input.ident, input.generics.split_for_impl());
    Ok(quote! {
        // SAFETY: it is not plain, and its methods only call those of its fields.
        #[automatically_derived]
        unsafe impl #generics ::twill::Data for #name #arguments #bounds {
            const SIZE: ::core::primitive::usize = #size;

            #[inline]
            fn pack(&self, out: &mut [::core::primitive::u8]) {
                let (value, mut out) = (*self, ::twill::data::Packer(out));
                #pack
            }

            #[inline]
            fn unpack(bytes: &[::core::primitive::u8]) -> ::core::option::Option<Self> {
                let mut bytes = ::twill::data::Unpacker(bytes);
                ::core::option::Option::Some(#unpack)
            }
        }

        #[automatically_derived]
        impl #generics ::twill::AsBuffer<Self> for #name #arguments #bounds {
            fn selection(&self) -> ::twill::Selection<'_, Self> {
                ::core::slice::from_ref(self).into()
            }
        }

        #[automatically_derived]
        impl #generics ::twill::AsBufferMut<Self> for #name #arguments #bounds {
            fn selection_mut(&mut self) -> ::twill::SelectionMut<'_, Self> {
                ::core::slice::from_mut(self).into()
            }
        }
    })
}

fn of_struct(fields: &Fields) -> Parts {
    let members: Vec<_> = fields.members().collect();
    let parts: Vec<_> = fields.iter().map(|it| of_field(&it.ty)).collect();
    let sizes = parts.iter().map(|it| &it.size);
    let (packs, unpacks) = (parts.iter().map(|it| &it.pack), parts.iter().map(|it| &it.unpack));
    Parts {
        size: quote!(0 #(+ #sizes)*),
        pack: quote!(#({ let value = value.#members; #packs })*),
        unpack: quote!(Self { #(#members: #unpacks),* }),
    }
}

/// An array or a tuple is taken apart here, since it cannot be `Data` unless it is `Pod`.
fn of_field(field: &Type) -> Parts {
    match field {
        Type::Group(inner) => of_field(&inner.elem),
        Type::Paren(inner) => of_field(&inner.elem),
        Type::Array(array) => {
            let (len, Parts { size, pack, unpack }) = (&array.len, of_field(&array.elem));
            Parts {
                size: quote!((#len) * (#size)),
                pack: quote!(for value in value { #pack }),
                unpack: quote!(::twill::data::array(|| {
                    let item = #unpack;
                    ::core::option::Option::Some(item)
                })?),
            }
        }
        Type::Tuple(tuple) => {
            let parts: Vec<_> = tuple.elems.iter().map(of_field).collect();
            let (sizes, places) =
                (parts.iter().map(|it| &it.size), (0..parts.len()).map(syn::Index::from));
            let (packs, unpacks) =
                (parts.iter().map(|it| &it.pack), parts.iter().map(|it| &it.unpack));
            Parts {
                size: quote!(0 #(+ #sizes)*),
                pack: quote!(#({ let value = value.#places; #packs })*),
                unpack: quote!((#(#unpacks,)*)),
            }
        }
        _ => Parts {
            size: quote!(<#field as ::twill::Data>::SIZE),
            pack: quote!(out.put(&value);),
            unpack: quote!(bytes.take::<#field>()?),
        },
    }
}

/// A variant is its discriminant, as a C `int`.
fn of_enum(it: &DataEnum) -> Parts {
    let variants: Vec<_> = it.variants.iter().map(|it| &it.ident).collect();
    Parts {
        size: quote!({
            use ::core::primitive::{i32, i128};
            #(::core::assert!(Self::#variants as i32 as i128 == Self::#variants as i128, "it must fit an i32");)*
            4
        }),
        pack: quote!(out.put(&(value as ::core::primitive::i32));),
        unpack: quote!(match bytes.take::<::core::primitive::i32>()? {
            #(number if number == Self::#variants as ::core::primitive::i32 => Self::#variants,)*
            _ => return ::core::option::Option::None,
        }),
    }
}
