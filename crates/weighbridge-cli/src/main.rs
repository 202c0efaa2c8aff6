//! The `weigh` command.

fn main() -> std::process::ExitCode {
    weighbridge_cli::run(std::env::args_os()).into()
}
