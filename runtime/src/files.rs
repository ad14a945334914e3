//! Tensors in safetensors files.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use opforge_codegen::DType;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorView};

use crate::raw::{RawTensor, RawView, zeroed};
use crate::{Device, Element, Error, Result, Tensor, View};

/// The format's own limit.
const MOST_HEADER_BYTES: u64 = 100_000_000;

impl<T: Element> Tensor<T> {
    /// The tensor `name` of a safetensors file, of which nothing else is read but the header.
    /// A [`Float`](crate::Float) of another type is converted, to the nearest. Needs the
    /// `safetensors` feature.
    ///
    /// # Errors
    /// [`Error::File`] if the file cannot be read, or has no such tensor of such a type.
    pub fn load(device: &Device, path: impl AsRef<Path>, name: &str) -> Result<Self> {
        let path = path.as_ref();
        let file = File::open(path).map_err(|error| in_file(path, error))?;
        let tensor = Reader::new(path, file)?.load(name, Some(T::DTYPE), device)?;
        let tensor = tensor.ok_or_else(|| in_file(path, format!("there is no tensor `{name}`")));
        tensor.map(Self::from_raw)
    }

    /// Writes a safetensors file that holds this tensor as `name`. Needs the `safetensors` feature.
    ///
    /// # Errors
    /// As [`save_tensors`].
    pub fn save(&self, path: impl AsRef<Path>, name: &str) -> Result<()> {
        save_tensors(path, &[(name, self)])
    }
}

/// A [`Tensor`] or a [`View`] of any type, for [`save_tensors`]. Only opforge implements it.
pub trait AnyTensor {
    #[doc(hidden)]
    fn untyped(&self) -> RawView<'_>;
}

impl<T: Element> AnyTensor for Tensor<T> {
    fn untyped(&self) -> RawView<'_> {
        self.view().raw
    }
}

impl<T: Element> AnyTensor for View<'_, T> {
    fn untyped(&self) -> RawView<'_> {
        self.raw.reborrow()
    }
}

impl AnyTensor for RawTensor {
    fn untyped(&self) -> RawView<'_> {
        self.view()
    }
}

/// Writes a safetensors file of these tensors. Needs the `safetensors` feature.
///
/// # Errors
/// [`Error::File`] if a name is given twice, or the file cannot be written; or a fault of a
/// tensor's device. What the path held is then kept.
pub fn save_tensors(path: impl AsRef<Path>, tensors: &[(&str, &dyn AnyTensor)]) -> Result<()> {
    let (path, mut names) = (
        path.as_ref(),
        rustc_hash::FxHashSet::from_iter(["__metadata__"]),
    );
    if let Some((name, _)) = tensors.iter().find(|(name, _)| !names.insert(name)) {
        return Err(in_file(path, format!("the name `{name}` is taken")));
    }
    let contents = tensors
        .iter()
        .map(|(_, tensor)| tensor.untyped().read::<u8>());
    let contents = contents.collect::<Result<Vec<_>>>()?;
    let entries = tensors
        .iter()
        .zip(&contents)
        .map(|(&(name, tensor), bytes)| {
            let view = tensor.untyped();
            Ok((
                name,
                TensorView::new(stored_as(view.dtype()), view.shape().to_vec(), bytes)?,
            ))
        });
    let bytes = (entries.collect::<Result<Vec<_>, _>>())
        .and_then(|entries| safetensors::serialize(entries, None));
    replace(path, &bytes.map_err(|error| in_file(path, error))?)
        .map_err(|error| in_file(path, error))
}

/// Half a file must not pass for a result. A link, a pipe or a device is not ours to replace.
fn replace(path: &Path, bytes: &[u8]) -> io::Result<()> {
    if path.symlink_metadata().is_ok_and(|kind| !kind.is_file()) {
        return std::fs::write(path, bytes);
    }
    let folder = path.parent().unwrap_or(path);
    let mut file = tempfile::Builder::new().make_in(folder, |path| File::create_new(path))?;
    file.write_all(bytes)?;
    Ok(file.persist(path).map(drop)?)
}

/// A file whose header has been read.
pub struct Reader<R> {
    path: PathBuf,
    source: R,
    header: Metadata,
    data_start: u64,
}

impl<R: Read + Seek> Reader<R> {
    pub fn new(path: &Path, mut source: R) -> Result<Self> {
        let mut start = Vec::new();
        let len = (source.by_ref().take(32).read_to_end(&mut start))
            .and_then(|_| source.seek(SeekFrom::End(0)));
        let len = len.map_err(|error| in_file(path, error))?;
        let mut read_header = || -> Result<(Metadata, u64), Box<dyn std::error::Error>> {
            let bytes = u64::from_le_bytes(*start.first_chunk().ok_or("it has no header")?);
            source.seek(SeekFrom::Start(8))?;
            let text = io::BufReader::new(source.by_ref().take(bytes.min(MOST_HEADER_BYTES)));
            let header: Metadata = serde_json::from_reader(text)?;
            match bytes
                .saturating_add(8)
                .saturating_add(header.data_len() as u64)
            {
                wanted if wanted == len => Ok((header, 8 + bytes)),
                wanted => Err(format!("it has {len} bytes, not {wanted}").into()),
            }
        };
        let (header, data_start) = read_header().map_err(|error| {
            Error::File(format!(
                "{} is not a safetensors file: {}",
                path.display(),
                unreadable(&start, error)
            ))
        })?;
        Ok(Self {
            path: path.to_owned(),
            source,
            header,
            data_start,
        })
    }

    /// `None` if the file has no such tensor. With no type `wanted`, it has the file's.
    pub fn load(
        &mut self,
        name: &str,
        wanted: Option<DType>,
        device: &Device,
    ) -> Result<Option<RawTensor>> {
        let Some(info) = self.header.info(name) else {
            return Ok(None);
        };
        let refuse = |why: String| in_file(&self.path, format!("`{name}`: {why}"));
        let dtype = (DType::ALL
            .into_iter()
            .find(|&dtype| stored_as(dtype) == info.dtype))
        .ok_or_else(|| refuse(format!("no op takes elements of {:?}", info.dtype)))?;
        let (wanted, (start, end)) = (wanted.unwrap_or(dtype), info.data_offsets);
        let is_float = |dtype: DType| dtype.is_float() && dtype.size() > 1;
        if wanted != dtype && !(is_float(wanted) && is_float(dtype)) {
            return Err(refuse(format!("it is {dtype}, not {wanted}")));
        }
        let mut bytes = zeroed::<u8>(end - start)?;
        (self
            .source
            .seek(SeekFrom::Start(self.data_start + start as u64)))
        .and_then(|_| self.source.read_exact(&mut bytes))
        .map_err(|error| refuse(error.to_string()))?;
        if wanted != dtype {
            bytes = converted(&bytes, dtype, wanted);
        }
        RawTensor::from_bytes(device, wanted, &info.shape, &bytes).map(Some)
    }
}

fn converted(bytes: &[u8], from: DType, to: DType) -> Vec<u8> {
    use bytemuck::pod_read_unaligned as read;
    fn each<T: bytemuck::Pod>(
        values: impl Iterator<Item = f64>,
        store: impl Fn(f64) -> T,
    ) -> Vec<u8> {
        bytemuck::cast_slice(&Vec::from_iter(values.map(store))).to_vec()
    }
    let values = bytes.chunks_exact(from.size()).map(|element| match from {
        DType::F16 => read::<f16>(element).to_f32().into(),
        DType::BF16 => read::<bf16>(element).to_f32().into(),
        DType::F32 => read::<f32>(element).into(),
        _ => read(element),
    });
    // An `f64` is rounded once, to what an `f32` holds exactly.
    let narrow = |value: f64| {
        (if from == DType::F64 {
            to.round(value)
        } else {
            value
        }) as f32
    };
    match to {
        DType::F16 => each(values, |value| f16::from_f32(narrow(value))),
        DType::BF16 => each(values, |value| bf16::from_f32(narrow(value))),
        DType::F32 => each(values, |value| value as f32),
        _ => each(values, |value| value),
    }
}

fn in_file(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::File(format!("{}: {error}", path.display()))
}

/// The format has no magic number, so the reader's own error says little about another format.
fn unreadable(start: &[u8], error: impl std::fmt::Display) -> String {
    match start {
        [] => "it is empty".into(),
        // Eight bytes give the length of the header, which is a JSON object.
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => format!("it is cut short or damaged ({error})"),
        [b'P', b'K', 3, 4, ..] | [0x80, 2..=5, ..] => "it is a zip archive or a pickle, as \
            `torch.save` writes; save the tensors with `safetensors.torch.save_file`"
            .into(),
        _ if start.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer; fetch the file with `git lfs pull`".into()
        }
        _ if start.starts_with(b"\x93NUMPY") => {
            "it is a NumPy array; save it with `safetensors.numpy.save_file`".into()
        }
        _ => "it does not start with the format's header".into(),
    }
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F32 => Dtype::F32,
        DType::F64 => Dtype::F64,
        DType::I8 => Dtype::I8,
        DType::U8 => Dtype::U8,
        DType::I32 => Dtype::I32,
        DType::U32 => Dtype::U32,
        DType::I64 => Dtype::I64,
        DType::I16 => Dtype::I16,
        DType::U16 => Dtype::U16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::Bool => Dtype::BOOL,
    }
}
