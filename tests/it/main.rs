//! Every integration test, in one binary, since linking is what is slow.

#[allow(dead_code)]
mod harness;
#[allow(dead_code)]
mod model;

#[allow(dead_code, unused_imports, unused_macros)]
mod channels;
mod first_run;
mod model_calls;
