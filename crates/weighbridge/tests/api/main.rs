//! The public API, without fixtures.

mod checkpoint;
mod compare;
mod envelope;
mod folders;
mod gguf;
mod golden;
mod hurray;
mod jobs;
mod mutation;
mod publishing;
mod pytorch_numpy;
mod replacing;
mod safetensors;
mod sets;
mod support;
mod trit;
mod ztensor;
