//! The `weigh` command, run as a process.

mod command;
mod converting;
mod inspecting;
mod jobs;
mod sets;
mod trit;
