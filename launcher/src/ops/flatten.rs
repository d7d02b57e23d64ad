//! `flatten`: a snapshot of one layer, with the contents of another.

use snapblk_cache::catalog::{Kind, Record};
use snapblk_cache::extents::Content;
use snapblk_cache::layer::Layer;
use snapblk_cache::name::{Name, Reference};
use snapblk_cache::{Context, Result, merge};
use snapblk_snapshotter::job::{Chore, Copied, Marks};

use super::{snapshotter, stack, transfer};
use crate::host::Host;

pub fn flatten(host: &Host, snapshot: &Reference, name: &Name, marks: &Marks) -> Result<Copied> {
    let flatten = || {
        host.catalog.check_free(name)?;
        let source = transfer::find_or_pull(host, snapshot)?.record;
        let layers = transfer::open(host, &source.layers)?;
        let bar = snapshotter::start_bar(host, "copying".into(), layers.data_bytes());
        stack::with_new_layer(host, |layer: &Layer| {
            let extents = merge::merge(&layers, layer, true, |bytes| {
                bar.inc(bytes);
                Ok(())
            })?;
            let mut record =
                Record::new(Kind::Snapshot, source.size_bytes, Some(source.id), vec![layer.id()]);
            record.details.image = source.details.image;
            marks.apply(&mut record);
            let entry = host.catalog.edit(|edit| edit.add(name, &record))?;
            snapshotter::later(host, Chore::Hash(layer.id()));
            Ok(Copied { entry, data_bytes: extents.bytes(Content::Data) })
        })
    };
    flatten().context(|| format!("cannot flatten \"{snapshot}\""))
}
