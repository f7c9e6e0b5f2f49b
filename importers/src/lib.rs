//! Lowers model files to the graph of [`burst_model`].
