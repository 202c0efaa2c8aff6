//! The public API, without fixtures.

mod compare;
mod envelope;
mod folders;
mod gguf;
mod publishing;
mod safetensors;
mod support;
mod ztensor;
