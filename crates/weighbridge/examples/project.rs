//! Maps a `.trit` file and runs one projection, straight on its planes.
//!
//! Usage: `project MODEL.trit [TENSOR [X...]]`. Without a name it takes the first ternary tensor,
//! and without values a vector of ones. It prints the output, a value to a line.

use std::io::Write;
use std::process::ExitCode;

use weighbridge::{Activations, TernaryMatrix, Type};

fn project() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let model =
        weighbridge::open(arguments.next().ok_or("usage: project MODEL.trit [TENSOR [X...]]")?)?;
    let tensor = match arguments.next() {
        Some(name) => model.tensor(&name)?,
        None => {
            let mut tensors = model.tensors().iter();
            tensors.find(|tensor| tensor.dtype() == Type::TRIT).ok_or("no tensor is ternary")?
        }
    };
    let matrix =
        TernaryMatrix::new(tensor)?.with_threads(std::thread::available_parallelism()?.get());

    let mut input = arguments.map(|value| value.parse()).collect::<Result<Vec<f32>, _>>()?;
    if input.is_empty() {
        input = vec![1.0; matrix.columns()];
    }
    let mut output = vec![0.0; matrix.rows()];
    matrix.multiply(&Activations::quantize(&input)?, &mut output)?;

    eprintln!("{}: {matrix:?}", weighbridge::escape(tensor.name()));
    let mut stdout = std::io::stdout().lock();
    Ok(output.iter().try_for_each(|value| writeln!(stdout, "{value}"))?)
}

fn main() -> ExitCode {
    match project() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
