//! Writing tensors from buffers to a file.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;
use std::{fs, io};

use safetensors::tensor::TensorInfo;
use serde::ser::{SerializeMap, Serializer};

use super::draft::Draft;
use super::dtype::to_stored;
use super::file::{self, failed};
use super::header::METADATA;
use super::shard::MAX_HEADER;
use super::{Brief, View, invalid};
use crate::fence::Mode;
use crate::support::unless_out_of_memory;
use crate::transfer::Flow;
use crate::{Queue, Result};

/// Tensors below this size are downloaded together, a chunk's worth at a time.
const SMALL: usize = 1 << 20;

/// Writes `tensors` and `metadata` to a file. It takes the place of any earlier one at `path` only once
/// it is whole and on the disk, so a failure leaves that as it was. A link is replaced too, and what it
/// points to stays, as a cache of models needs. The same tensors, in the same order, and the same metadata
/// give the same bytes.
///
/// The new file has the earlier one's permissions, and its owner and group where this user may set them. It
/// starts as a hidden file in the same folder. If the process is killed, the next save to that folder
/// deletes it; one from another machine, or after a restart, does so once it is 15 minutes old.
///
/// A [replay](Queue::replay) that writes a tensor comes before all of them are read, or after.
///
/// Blocks until the file and its name are on the disk. Fails, before anything is written, if `path` is
/// something other than an ordinary file, if the system cannot tell what is there, if a name occurs twice or is
/// the format's own `__metadata__`, if a tensor's [elements](View::new) do not match its type and shape, or if
/// the header would be past the format's limit. Fails later if the system does, or as [`Queue::read`] does. Only
/// a failure to sync the folder comes after the new file has taken its place.
///
/// ```
/// # use cuda_copy::{safetensors::*, *};
/// # let queue = Queue::new(&cuda_sim::Sim::new().device(0)?)?;
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("model.safetensors");
/// let weights = queue.zeros::<f32>(6)?;
/// save(&queue, &path, [View::new("w", Dtype::F32, &[2, 3], &weights)], &Default::default())?;
/// assert_eq!(Checkpoint::open(&path)?.entries()[0].shape(), [2, 3]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn save<'a>(
    queue: &Queue,
    path: impl AsRef<Path>,
    tensors: impl IntoIterator<Item: Into<View<'a>>>,
    metadata: &BTreeMap<String, String>,
) -> Result<()> {
    let (path, mut views) = (
        path.as_ref(),
        Vec::from_iter(tensors.into_iter().map(Into::into)),
    );
    // The widest types go first, so that every tensor is aligned for its own.
    views.sort_by_key(|view| std::cmp::Reverse(view.dtype.bits()));
    let refuse = |cause: String| invalid(format!("cannot save {}: {cause}", path.display()));
    let header = header(&views, metadata).map_err(refuse)?;
    let earlier = match fs::metadata(path) {
        Ok(earlier) => Some(earlier),
        Err(error) if error.kind() == io::ErrorKind::NotFound => None,
        Err(error) => return Err(failed("save", path, error)),
    };
    if earlier.as_ref().is_some_and(|it| !it.is_file()) {
        return Err(refuse("it is not an ordinary file".into()));
    }

    queue.refuse_capture("a save")?;
    let uses = views.iter().map(|view| (view.bytes.region(), Mode::Read));
    let step = queue.stream().step(uses)?;
    let draft = Draft::new(path, earlier.as_ref())?;
    let write = |bytes: &[u8], position: usize| {
        file::write_at(draft.file(), bytes, position as u64).map_err(|it| failed("save", path, it))
    };
    write(&header, 0)?;
    let (mut position, mut rest) = (header.len(), &views[..]);
    while !rest.is_empty() {
        let mut size = 0;
        let ends_batch = |view: &View<'_>| {
            size += view.bytes.len();
            view.bytes.len() >= SMALL || size > queue.options().largest_chunk()
        };
        let count = rest.iter().position(ends_batch).unwrap_or(rest.len());
        let batch;
        (batch, rest) = rest.split_at(count.max(1));
        let download = || queue.download_many(batch.iter().map(|view| view.bytes));
        let together = (count > 1).then(|| unless_out_of_memory(download()));
        if let Some(download) = together.transpose()?.flatten() {
            let bytes = download.wait()?;
            write(&bytes, position)?;
            position += bytes.len();
            continue;
        }
        for &View { bytes, .. } in batch {
            // On one thread: writes to a file take turns anyway, and long ones leave it in large pages
            // of the cache, which are quicker to read.
            queue.drain_chunks(bytes, Flow::of(bytes.len()), |_, range, chunk| {
                write(chunk.view()?, position + range.start)
            })?;
            position += bytes.len();
        }
    }
    drop(step);
    draft.publish()
}

/// All that comes before the tensors' bytes, or what is wrong with them.
fn header(views: &[View<'_>], metadata: &BTreeMap<String, String>) -> Result<Vec<u8>, String> {
    let (mut names, mut json, mut end) = (HashSet::from([METADATA]), Vec::new(), 0_usize);
    let describe = |error: serde_json::Error| error.to_string();
    // The `safetensors` crate would write the metadata in the order of a hash table.
    let mut serializer = serde_json::Serializer::new(&mut json);
    let mut map = serializer.serialize_map(None).map_err(describe)?;
    if !metadata.is_empty() {
        map.serialize_entry(METADATA, metadata).map_err(describe)?;
    }
    for view @ &View {
        name,
        dtype,
        shape,
        bytes,
        ..
    } in views
    {
        if !names.insert(name) {
            return Err(format!("the name `{}` is taken", Brief(name)));
        }
        view.check()?;
        let start = end;
        end =
            (start.checked_add(bytes.len())).ok_or("the tensors are more than a file can hold")?;
        let info = TensorInfo {
            dtype: to_stored(dtype).ok_or_else(|| format!("the format has no type {dtype}"))?,
            shape: shape.to_vec(),
            data_offsets: (start, end),
        };
        map.serialize_entry(name, &info).map_err(describe)?;
    }
    map.end().map_err(describe)?;
    json.resize(json.len().next_multiple_of(8), b' ');
    match json.len() as u64 {
        length @ ..=MAX_HEADER => Ok([&length.to_le_bytes()[..], &json].concat()),
        length => Err(format!(
            "its header would have {length} bytes, past the format's limit of 100 MB"
        )),
    }
}
