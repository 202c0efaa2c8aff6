//! The files that accompany a release: checksums, a README and an Ollama Modelfile.
