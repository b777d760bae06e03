//! `Debug` for the public types that have nothing to derive it from.

use std::fmt::{Debug, Formatter, Result};

use bytemuck::Pod;

use super::*;
use crate::{collective, io, op, raw, topology};

/// Each row gives a type's generics, the type, and the fields to show.
macro_rules! debug {
    (|$it:ident| $([$($generics:tt)*] $type:ty { $($field:ident: $value:expr),* })*) => {$(
        impl<$($generics)*> Debug for $type {
            fn fmt(&self, f: &mut Formatter<'_>) -> Result {
                #[allow(unused_variables)]
                let $it = self;
                let name = stringify!($type).split('<').next().and_then(|it| it.rsplit(':').next());
                f.debug_struct(name.unwrap_or_default().trim())
                    $(.field(stringify!($field), &$value))*
                    .finish_non_exhaustive()
            }
        }
    )*};
}

debug! {
    |it|
    [T: Threading] Universe<T> { world: it.world() }
    [T: Threading] Communicator<'_, T> { rank: it.rank(), size: it.size() }
    [T: Threading] Intercommunicator<'_, T> { rank: it.rank(), size: it.size(), remote_size: it.remote_size() }
    [T: Threading] Message<'_, T> { status: it.status() }
    [T: Threading] Port<'_, T> { name: it.name() }
    [T: Threading] File<'_, T> { mode: it.mode(), view: it.view() }
    [T: Threading] Session<'_, T> {}
    [T: Threading] Duplication<'_, T> {}
    [T: Threading] Futures<'_, '_, T> {}
    [R: 'static, T: Threading] Pending<'_, R, T> {}
    [R, T: Threading] Underway<'_, R, T> {}
    [E] Request<'_, E> { is_active: it.is_active() }
    [E] Selection<'_, E> { len: it.len() }
    [E] SelectionMut<'_, E> { len: it.len() }
    [E: Pod] Memory<E> { len: it.len() }
    [E, T: Threading] Partition<'_, E, T> { index: it.index(), len: it.len() }
    [E, T: Threading] PartitionedSend<'_, E, T> {}
    [E] PartitionedReceive<'_, E> {}
    [E, T: Threading] Window<'_, E, T> {}
    [E] Epoch<'_, E> {}
    [] Scope<'_, '_> {}
    [] Collectives<'_, '_, '_> {}
    [] Funneled {}
    [] Multiple {}
    [] crate::Buffer { len: it.len() }
    [] io::Items { datatype: it.datatype(), bytes: it.bytes() }
    [] io::ItemsMut<'_> { datatype: it.datatype(), bytes: it.bytes() }
    [] collective::Layout { nodes: it.nodes(), most_on_a_node: it.most_on_a_node() }
    [] op::Reduction { unit: it.unit(), commutes: it.commutes() }
    [] raw::Comm { rank: it.rank(), size: it.size() }
    [] raw::Request { is_complete: it.is_complete() }
    [] raw::Group { size: it.size(), rank: it.rank() }
    [] raw::File { mode: it.mode(), view: it.view() }
    [] raw::Message { status: it.status() }
    [] raw::Window { flavor: it.flavor() }
    [] raw::Engine {}
    [] raw::Access {}
    [] raw::Allocation {}
    [] raw::Bridge<'_> {}
    [] raw::Completer {}
    [] raw::FailureWatch {}
    [] raw::Partitioned {}
    [] raw::Persistent {}
    [] raw::SendBuffer {}
    [] raw::Source {}
    [] raw::Target<'_> {}
    [] collective::ReservedTags {}
    [] topology::Shares {}
}
