//! The `weigh` command, run as a process.

mod command;
mod converting;
mod faults;
mod inspecting;
mod jobs;
mod options;
mod real_files;
mod sets;
mod side_files;
mod signals;
mod trit;
