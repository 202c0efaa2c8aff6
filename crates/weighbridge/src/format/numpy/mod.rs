//! NumPy's `.npy`, which is one nameless array, and `.npz`, a zip archive of those.
//!
//! Arrays of objects are pickles, and are never opened.

mod header;

use std::cmp::Ordering;

use self::header::Header;
use super::{Container, InFolder, LONE_TENSOR, Script, Step, Writable, WriteOptions, raw, zip};
use crate::error::{Error, Result};
use crate::io::Source;
use crate::model::{Format, Layout, Model, Name, Order, Part, Tensor};

const SUFFIX: &str = ".npy";

pub(crate) struct Npy;

impl Container for Npy {
    fn format(&self) -> Format {
        Format::NPY
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["npy"]
    }

    fn in_folder(&self) -> InFolder {
        InFolder::LAST_RESORT
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        head.starts_with(header::MAGIC)
    }

    fn read(&self, source: &Source) -> Result<Model> {
        let mut model = Model::read_from(Format::NPY, source);
        model.push(read_array(LONE_TENSOR.into(), &Part::whole(source))?)?;
        Ok(model)
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(super::any_order)
    }
}

impl Writable for Npy {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        check_array(tensor, Format::NPY)
    }

    fn warnings(&self, model: &Model) -> Vec<String> {
        let named = model.tensors().iter().take(1).filter(|tensor| tensor.name() != LONE_TENSOR);
        named.map(|tensor| format!("names left out: {}", tensor.name())).collect()
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        check_options(options, Format::NPY)?;
        let [tensor] = model.tensors() else {
            let message = format!("an .npy file holds one tensor, not {}", model.tensors().len());
            return Err(Error::refused("npy.count", message)
                .with_hint("write an .npz, or select one tensor"));
        };
        let mut script = Script::default();
        script.push(Step::Bytes(header::write(tensor.dtype, &tensor.shape)));
        script.push(Step::Part(tensor.data()?.clone()));
        Ok(script)
    }
}

pub(crate) struct Npz;

impl Container for Npz {
    fn format(&self) -> Format {
        Format::NPZ
    }

    fn extensions(&self) -> &'static [&'static str] {
        &["npz"]
    }

    /// PyTorch keeps every entry in a folder, under a name that no array has.
    fn in_folder(&self) -> InFolder {
        InFolder::LAST_RESORT
    }

    fn recognizes(&self, head: &[u8]) -> bool {
        zip::first_name(head).is_some_and(|name| {
            name.ends_with(SUFFIX.as_bytes())
                || !name.contains(&b'/')
                || head.ends_with(name) && name.len() > 200
        })
    }

    fn read(&self, source: &Source) -> Result<Model> {
        let mut model = Model::read_from(Format::NPZ, source);
        let mut skipped = Vec::new();
        for (file, part) in zip::entries(source)? {
            let Some(name) = file.stored().strip_suffix(SUFFIX.as_bytes()).map(Name::from_bytes)
            else {
                skipped.push(file.to_string());
                continue;
            };
            match read_array(name.clone(), &part) {
                Err(error) if error.rule() == Some(header::NOT_NUMBERS) => {
                    let cause = "no array of numbers".to_owned();
                    model.push(Tensor::unreadable_for(&name, cause, part.len, error))?;
                }
                tensor => {
                    model.push_backed(tensor.map_err(|error| error.in_tensor(&name))?, &part)?
                }
            }
        }
        let unreadable = model.tensors().iter().filter(|it| it.why_unreadable().is_some());
        let others =
            [skipped.clone(), unreadable.map(|it| it.name().to_owned()).collect()].concat();
        if !others.is_empty() && others.len() == skipped.len() + model.tensors().len() {
            let others = super::abridged(&others);
            let message = format!("this zip archive has no array of numbers, only {others}");
            return Err(Error::unsupported("npz.no_arrays", message));
        }
        if !skipped.is_empty() {
            let skipped = super::abridged(&skipped);
            model.notes.push(format!("{source}: skipped, as they are no arrays: {skipped}"));
        }
        Ok(model)
    }

    fn tensor_order(&self) -> Option<fn(&Tensor, &Tensor) -> Ordering> {
        Some(super::any_order)
    }
}

impl Writable for Npz {
    fn check_tensor(&self, tensor: &Tensor) -> Result<()> {
        let name = &tensor.name;
        // Python's zipfile cuts a name at NUL and turns backslashes round on Windows. An unpacker
        // could be led out of its folder by the rest.
        let is_safe = name.split('/').all(|part| !matches!(part, "" | ".."));
        let is_short = name.len() + SUFFIX.len() <= u16::MAX.into();
        if !(name.is_utf8() && is_safe && is_short) || name.contains(['\0', '\\']) {
            return Err(Error::refused(
                "npz.name",
                "a file in a zip archive cannot have this name",
            ));
        }
        check_array(tensor, Format::NPZ)
    }

    fn script(&self, model: &Model, options: &WriteOptions) -> Result<Script> {
        check_options(options, Format::NPZ)?;
        let files = model.tensors().iter().map(|tensor| {
            let header = header::write(tensor.dtype, &tensor.shape);
            Ok((format!("{}{SUFFIX}", tensor.name), header, tensor.data()?.clone()))
        });
        Ok(zip::script(files.collect::<Result<_>>()?))
    }
}

/// The array that fills `file`.
fn read_array(name: Name, file: &Part) -> Result<Tensor> {
    let Header { bytes, dtype, is_big_endian, is_fortran, shape } = Header::read(file)?;
    let len = Tensor::dense_byte_len(dtype, &shape).map_err(|e| e.into_malformed("npy.shape"))?;
    let start = bytes.len() as u64;
    match len.cmp(&(file.len - start)) {
        Ordering::Equal => {}
        Ordering::Greater => {
            let expected = u128::from(start) + u128::from(len);
            return Err(super::cut_short("npy.truncated", expected, file.len, &name));
        }
        Ordering::Less => {
            let message = format!("{} trailing bytes follow the array", file.len - start - len);
            return Err(Error::malformed("npy.trailing_bytes", message));
        }
    }
    let data = raw::window(file, dtype, start, len).with_digest(zip::digest_after(file, &bytes));
    let data = if is_big_endian { raw::from_big_endian(data) } else { data };
    if !is_fortran || len == 0 || shape.iter().filter(|&&axis| axis > 1).count() < 2 {
        return Ok(Tensor::dense(name, shape, data));
    }
    let layout = Layout::Placed { order: Order::ColumnMajor, offset: 0 };
    let tensor = Tensor::laid_out(name, shape, dtype, layout, vec![data]);
    tensor.validate().map(|()| tensor)
}

fn check_array(tensor: &Tensor, format: Format) -> Result<()> {
    super::check_plain(tensor, format, "npy.layout")?;
    if header::type_code(tensor.dtype).is_none() {
        return Err(Error::refused("npy.dtype", format!("NumPy has no type {}", tensor.dtype)));
    }
    if tensor.shape.len() > header::MOST_AXES {
        let message = format!("NumPy allows at most {} axes", header::MOST_AXES);
        return Err(Error::refused("npy.rank", message));
    }
    Ok(())
}

fn check_options(options: &WriteOptions, format: Format) -> Result<()> {
    match options.alignment.is_some() || options.compress {
        true => {
            Err(Error::invalid(format!("{format} is neither aligned nor compressed on request")))
        }
        false => Ok(()),
    }
}
