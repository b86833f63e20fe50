//! Writing tensors from buffers to a file.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::path::Path;

use safetensors::tensor::{Metadata, TensorInfo};

use super::dtype::{bytes_of, to_stored};
use super::file::{self, failed};
use super::shard::MAX_HEADER;
use super::{Dtype, Tensor, invalid};
use crate::queue::Flow;
use crate::staging::unless_out_of_memory;
use crate::{Pod, Queue, Result, Slice};

/// Tensors below this size are downloaded together, a chunk's worth at a time.
const SMALL: usize = 1 << 20;

/// A tensor to [`save`]. A `&`[`Tensor`] converts into one.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    name: &'a str,
    dtype: Dtype,
    shape: &'a [usize],
    bytes: Slice<'a, u8>,
}

impl<'a> View<'a> {
    /// `elements`, in any space, as a dense and row-major tensor. Only their bytes matter, whose number
    /// the save checks. Does not block.
    pub fn new<T: Pod>(
        name: &'a str,
        dtype: Dtype,
        shape: &'a [usize],
        elements: impl Into<Slice<'a, T>>,
    ) -> Self {
        let bytes = elements.into().into_bytes();
        Self {
            name,
            dtype,
            shape,
            bytes,
        }
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::new(
            tensor.name(),
            tensor.dtype(),
            tensor.shape(),
            tensor.buffer(),
        )
    }
}

/// Writes `tensors` and `metadata` to a file. It takes the place of any earlier one at `path` only once
/// it is whole and on the disk, so a failure leaves that as it was. A link is replaced too, and what it
/// points to stays, as a cache of models needs.
///
/// Blocks until then. Fails, before anything is written, if `path` is something other than an ordinary file,
/// if a name occurs twice or is the format's own `__metadata__`, if a tensor's bytes do not match its type
/// and shape, or if the header would be past the format's limit. Fails later if the system does, or as
/// [`Queue::read`] does.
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
    let earlier = fs::metadata(path).ok();
    if earlier.as_ref().is_some_and(|it| !it.is_file()) {
        return Err(refuse("it is not an ordinary file".into()));
    }

    let fail = |error| failed("save", path, error);
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty());
    // Made as any new file is, and not for its owner alone.
    let draft =
        tempfile::Builder::new().make_in(folder.unwrap_or(".".as_ref()), |it| File::create_new(it));
    let draft = draft.map_err(fail)?;
    if let Some(earlier) = earlier {
        draft
            .as_file()
            .set_permissions(earlier.permissions())
            .map_err(fail)?;
    }
    let write = |bytes: &[u8], position: usize| {
        file::write_at(draft.as_file(), bytes, position as u64).map_err(fail)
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
    draft.as_file().sync_all().map_err(fail)?;
    draft.persist(path).map(drop).map_err(|it| fail(it.error))
}

/// All that comes before the tensors' bytes, or what is wrong with them.
fn header(views: &[View<'_>], metadata: &BTreeMap<String, String>) -> Result<Vec<u8>, String> {
    let (mut names, mut infos, mut end) = (HashSet::from(["__metadata__"]), Vec::new(), 0_usize);
    for &View {
        name,
        dtype,
        shape,
        bytes,
    } in views
    {
        if !names.insert(name) {
            return Err(format!("the name `{name}` is taken"));
        }
        if bytes_of(dtype, shape) != Some(bytes.len()) {
            let found = bytes.len();
            return Err(format!(
                "tensor `{name}` has {found} bytes, which is not {shape:?} of {dtype}"
            ));
        }
        let start = end;
        end =
            (start.checked_add(bytes.len())).ok_or("the tensors are more than a file can hold")?;
        let dtype = to_stored(dtype).ok_or_else(|| format!("the format has no type {dtype}"))?;
        let (shape, data_offsets) = (shape.to_vec(), (start, end));
        infos.push((
            name.to_owned(),
            TensorInfo {
                dtype,
                shape,
                data_offsets,
            },
        ));
    }
    let metadata = (!metadata.is_empty()).then(|| metadata.clone().into_iter().collect());
    let header = Metadata::new(metadata, infos).map_err(|error| error.to_string())?;
    let mut json = serde_json::to_vec(&header).map_err(|error| error.to_string())?;
    json.resize(json.len().next_multiple_of(8), b' ');
    match json.len() as u64 {
        length @ ..=MAX_HEADER => Ok([&length.to_le_bytes()[..], &json].concat()),
        length => Err(format!(
            "its header would have {length} bytes, past the format's limit of 100 MB"
        )),
    }
}
